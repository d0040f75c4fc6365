"""One window's findings: its faults in the order of what their fixes should give."""

import math
from collections.abc import Iterator

from msgspec import structs

from batchscope.analysis.causes.base import NOTABLE, Branch, Match, RuledOut
from batchscope.analysis.causes.cache_misses import Misses
from batchscope.analysis.causes.kv_pool import OF_THE_POOL
from batchscope.analysis.diagnosis import breakdown, no_fault
from batchscope.analysis.diagnosis.gain import Pricer
from batchscope.analysis.diagnosis.judge import Judgement, Verdict, standing
from batchscope.analysis.evidence.window import Window, typical
from batchscope.analysis.servers import changes
from batchscope.records.finding import Cause, Finding, NextLimit, Prediction
from batchscope.records.server_log import Sample, ServerKind

_UNKNOWN_SHARE = 0.2  # for ranking alone


def rank(judgement: Judgement) -> list[Finding]:
    pricer = Pricer(judgement)
    priced: dict[Verdict, Prediction | None] = {}
    for verdict in _by_gain(pricer):
        gain = pricer.price([*priced, verdict])
        if not (verdict.assessment.is_suspected and gain and _is_nothing(gain)):
            priced[verdict] = gain
    savings = [(each.cause.value, _saving(each, gain)) for each, gain in priced.items()]
    if not priced:
        priced = {no_fault.conclude(judgement): None}
    first, *others = _in_turn(priced)
    parts, limit = breakdown.account(pricer, savings)
    leading = next(iter(priced))
    rivals = [
        x
        for x in judgement.candidates
        if leading.is_limit and leading.match is not Match.SHOWN and x.cause is not leading.cause
    ]
    futile = [
        f"{x.assessment.fix.knob or x.cause} also binds, but on a full device lifting it mostly moves the "
        "wait from before the first token to between tokens"
        for x in judgement.futile
        if x.match is Match.SHOWN and leading.branch is Branch.DEVICE
    ]
    first = structs.replace(
        first,
        evidence=first.evidence + futile + [f"candidate: {no_fault.describe_candidate(x)}" for x in rivals],
        ruled_out=_ruled_out(judgement, {cause for each in priced for cause in each.lifts}),
        next_limit=_next_limit(judgement, leading),
        breakdown=parts,
        card_limit=limit,
        prefix_cache=misses.describe() if (misses := Misses.of(judgement.window)) else None,
    )
    return [first, *others]


def unpriced(judgement: Judgement) -> list[Finding]:
    return list(map(as_finding, judgement.faults or [no_fault.conclude(judgement)]))


def _is_nothing(gain: Prediction) -> bool:
    """Under arrivals a fix shows only in the latency."""
    throughput, latency = gain.throughput_ratio, gain.latency_ratio
    is_quicker = gain.stall_ms or (latency and (latency.best or 1) < 1 - NOTABLE)
    return bool(throughput and throughput.high < 1 + NOTABLE and not is_quicker)


def _in_turn(priced: dict[Verdict, Prediction | None]) -> Iterator[Finding]:
    """Each gain is on top of the fixes before it, so each command has those too."""
    made = None
    for verdict, gain in priced.items():
        finding, window = as_finding(verdict), verdict.window
        if finding.change and finding.command and (line := window.settings.command):
            made = changes.joined(made, finding.change)
            finding = structs.replace(finding, command=changes.corrected(line, made, window.server))
        yield structs.replace(finding, predicted_gain=gain)


def _by_gain(pricer: Pricer) -> list[Verdict]:
    """Each next one gains most on top of those before it. Within the noise, the lower limit stays first."""
    left = list(pricer.judgement.faults)
    ranked: list[Verdict] = []

    def gain(verdict: Verdict) -> float:
        made = [each for each in ranked if not pricer.lacks(each)]
        if pricer.lacks(verdict):
            return 1 / (1 - min(verdict.share or _UNKNOWN_SHARE, 1 - NOTABLE**2))
        return pricer.gain([*made, verdict]) / max(1e-9, pricer.gain(made) if made else 1)

    while left:
        rivals = [each for each in left if standing(each) == standing(left[0])]
        gains = [gain(each) for each in rivals] if rivals[1:] else [1]
        ranked.append(
            next(x for x, own in zip(rivals, gains, strict=True) if own * (1 + NOTABLE / 2) >= max(gains))
        )
        left.remove(ranked[-1])
    return ranked


def _saving(verdict: Verdict, gain: Prediction | None) -> float:
    if gain and gain.throughput_ratio and gain.throughput_ratio.best:
        step_ratio = (gain.itl_ratio and gain.itl_ratio.best) or 1  # arrivals bound the throughput's
        return max(0.0, 1 - 1 / gain.throughput_ratio.best, 0 if gain.stall_ms else 1 - step_ratio)
    return 0 if verdict.is_limit else verdict.share or 0  # what waiting costs depends on the model


def as_finding(verdict: Verdict) -> Finding:
    window, assessment, fix = verdict.window, verdict.assessment, verdict.assessment.fix
    log, series, level = window.replica.log, window.context.series, window.level
    simulated = log.simulated or bool(level and level.simulated)
    at, basis = _source(verdict)
    replica = assessment.replica or (log.replica if window.context.is_one_of_several else None) or None
    notes = [window.curve.describe()] if window.curve else []
    if level and level.valid and (load := window.context.load):
        estimated = " (estimated from the quickest replies)" * level.effective_batch_estimated
        whom = f"of {load.amount:,} clients" if load.kind == "clients" else "requests"
        batch = min(level.effective_batch, load.amount if load.kind == "clients" else math.inf)
        notes.append(f"on average {batch:,.1f} {whom} were generating{estimated}")
    change = fix.change and changes.completed(fix.change, window.server, window.settings)
    line = window.settings.command
    name = f" ({series.name})" if series and series.name else ""
    return Finding(
        cause=verdict.cause,
        confidence=assessment.confidence,
        summary=assessment.summary + name + " (simulated)" * simulated,
        basis=basis,
        at=f"{at} ({replica})" if replica and log.engine and replica not in (at or "") else at,
        server=None if log.server is ServerKind.ANY else log.server,
        replica=replica,
        replicas=[replica] if replica else [],
        evidence=assessment.evidence + notes + log.notes,
        warnings=log.notes,
        knob=fix.knob,
        value=fix.value,
        fix=fix.advice,
        change=change,
        command=changes.corrected(line, change, window.server) if change and line else None,
        confirm=assessment.confirm,
        simulated=simulated,
    )


def _source(verdict: Verdict) -> tuple[str | None, str]:
    """Where it shows, and how much evidence that is."""
    window, assessment = verdict.window, verdict.assessment
    log = window.replica.log
    series = window.context.series
    origin = window.settings.origins.get(assessment.setting or "")
    place = (series.place if series else None) or log.source or None
    if assessment.basis:
        return assessment.at or place, assessment.basis
    if window.samples and not window.is_from_clients and not (assessment.is_suspected and origin):
        return _describe_samples(window, assessment.samples or (window.held if verdict.is_limit else []))
    timings = ("the clients' timings" if window.level else "a table") if series else None
    if origin and timings and not assessment.is_suspected:
        return origin.place, f"from settings, and {timings}"
    if origin:
        is_idle = bool(log.samples) and not any(sample.active for sample in log.samples)
        return origin.place, "from settings alone" + ", as no request was active" * is_idle
    return place, f"{timings} alone" if timings else "no load seen"


def _describe_samples(window: Window, own: list[Sample]) -> tuple[str, str]:
    sample = typical(own or window.samples)
    total = max(len(window.samples), len(own))
    thinning = window.replica.log.thinning
    noun = "iteration" if sample.iteration is not None else "sample"
    basis = f"in {len(own):,} of {total:,} loaded {noun}s" if own else f"{total:,} {noun}s seen"
    basis = f"one {noun} seen" if total == 1 else basis
    if thinning > 1:
        basis += f", an even 1 in {thinning:,} of those logged"
    if load := window.context.load:
        basis += f" at concurrency {load.amount:,}" if load.kind == "clients" else f" at {load}"
    place = window.replica.place(sample.line)
    return place if sample.iteration is None else f"{place}, iteration {sample.iteration}", basis


def _ruled_out(judgement: Judgement, found: set[Cause]) -> list[str]:
    if Cause.ENGINE_STALLED in found:
        return []
    found |= set(OF_THE_POOL[:2]) if found & set(OF_THE_POOL) else set()
    found |= {Cause.TOKEN_BUDGET_CAP} if Cause.PREFILL_INTERFERENCE in found else set()
    if judgement.faults and judgement.faults[0].branch is Branch.UPSTREAM:
        found |= {each.cause for each in judgement.verdicts if each.branch is Branch.UPSTREAM}
    reasons = (
        effect.reason if isinstance(effect := each.assessment.effect, RuledOut) else each.assessment.otherwise
        for each in sorted(judgement.verdicts, key=lambda each: not each.is_limit)
        if each.match is Match.RULED_OUT and each.cause not in found
    )
    return [reason for reason in reasons if reason]


def _next_limit(judgement: Judgement, leading: Verdict) -> NextLimit | None:
    """What binds once this limit is lifted. A server with no fault has none to name."""
    window = judgement.window
    if leading.branch in (Branch.DEVICE, Branch.STALLED):
        return None
    lifted = leading.lifts + (OF_THE_POOL if leading.cause in OF_THE_POOL else ())
    left = [
        x
        for x in judgement.verdicts
        if x.requests and x.assessment.allows and x.cause not in lifted and x.match is not Match.INFERRED
    ]
    if not left:
        limits = {"the KV pool": Cause.KV_POOL_EXHAUSTED, "the batch limit": Cause.BATCH_SIZE_CAP}
        unseen = next((name for name, cause in limits.items() if cause not in lifted), "the token budget")
        summary = f"{unseen} or the device; the start-up lines and the launch command would tell"
        return NextLimit(cause=Cause.UNDETERMINED, requests=None, knob=None, summary=summary)
    nearest, demand = min(left, key=lambda each: each.requests or 0), window.clients or window.demand
    requests, summary = int(nearest.requests or 0), nearest.assessment.allows
    if demand:
        summary += (
            f", and {demand:,} want to; so also {nearest.assessment.fix.advice}"
            if requests < demand
            else f", which is enough for these {demand:,}"
        )
    return NextLimit(
        cause=nearest.cause, requests=requests, knob=nearest.assessment.fix.knob, summary=summary
    )
