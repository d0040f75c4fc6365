"""Run the rules over the evidence, and rank what they find."""

from collections import defaultdict
from statistics import median_high

from batchscope.analysis.curve import Curve, highest
from batchscope.analysis.period import Period
from batchscope.analysis.rules import (
    batch_size,
    compute,
    curve_only,
    kv_pool,
    kv_reserved,
    preemption,
    static_batching,
    token_budget,
    unconstrained,
    undetermined,
)
from batchscope.analysis.rules.base import AdmissionRule, Verdict, counted
from batchscope.analysis.servers import DIALECTS
from batchscope.records.finding import Cause, Finding
from batchscope.records.load import Level
from batchscope.records.server_log import Sample, ServerLog

# The first that explains a step takes it. The KV pool is last, as it is known partly by elimination.
_ADMISSION_RULES: tuple[AdmissionRule, ...] = (
    batch_size,
    token_budget,
    static_batching,
    kv_pool,
    kv_reserved,
)
# Any server makes a burst of arrivals wait for a few steps. A limit binds when waiting is the rule.
_BINDING_SHARE = 0.3
_SECOND_CAUSE_SHARE = 0.25  # of the steps in which requests waited
_FAILING_SHARE = 0.1
_Explained = dict[AdmissionRule | None, list[Sample]]
_RANK_LAST = {Cause.COMPUTE_SATURATED: 1, Cause.UNDETERMINED: 2, Cause.HEALTHY: 3}


def diagnose(logs: list[ServerLog], levels: list[Level]) -> list[Finding]:
    """Findings, the most important first. There must be a log or a level."""
    periods = [(log, Period.loaded(log, levels)) for log in logs]
    # Logs are appended to, so one often holds the start before a fix beside the start that served the run.
    of_the_run = [(log, period) for log, period in periods if period and period.level]
    notes = []
    if of_the_run and len(of_the_run) < len(logs):
        notes = [
            f"left out: {counted(len(logs) - len(of_the_run), 'server start')} not logged during the run"
        ]
    elif levels and not of_the_run:
        notes = ["no step of this log falls in the run's highest level: it may be of another time or server"]
    per_log = [_diagnose_log(log, period, notes) for log, period in of_the_run or periods]
    per_log.sort(key=lambda findings: _RANK_LAST.get(findings[0].cause, 0))
    findings = [finding for findings in per_log for finding in findings]
    if not levels:
        return findings

    top, curve, basis = highest(levels), Curve.of(levels), "the clients' timings alone"
    if top.failed > _FAILING_SHARE * (top.failed + top.completed):
        failing = _finding(undetermined.failing(top), basis, top.simulated)
        return [failing, *(finding for finding in findings if finding.cause is not Cause.HEALTHY)]
    if findings:
        return findings
    verdict = curve_only.describe(min(levels, key=lambda level: level.concurrency), top, curve)
    return [_finding(verdict, basis, top.simulated, evidence=[curve.describe()] if curve else [])]


def _diagnose_log(log: ServerLog, period: Period | None, notes: list[str]) -> list[Finding]:
    if period is None or log.settings.pipelined:
        verdict = undetermined.pipelined() if period else undetermined.idle(DIALECTS[log.server])
        return [_finding(verdict, _seen(len(log.samples)), log.simulated, at=log.source, evidence=notes)]

    explained = _explain_waiting(period)
    waiting_share = sum(map(len, explained.values())) / len(period.samples)
    binding = _rank(explained) if waiting_share >= _BINDING_SHARE else []

    verdicts: list[tuple[Verdict, list[Sample] | None]] = []
    caveats = []
    if thrash := preemption.check(period):
        verdicts.append((thrash, [sample for sample in period.samples if sample.paused]))
    elif binding and (cost := compute.step_cost(period)) and compute.outweighs(cost, waiting_share):
        verdicts.append((compute.describe(period, cost), None))
        caveats = ["the device is full, so lifting this limit may cut TTFT but will hardly raise throughput"]
    for rule, samples in binding:
        verdict = (rule.describe if rule else undetermined.unexplained_wait)(period, _typical(samples))
        verdict.evidence += caveats
        verdicts.append((verdict, samples))
    if not verdicts:
        verdicts.append((unconstrained.describe(period, _typical(period.samples), waiting_share), None))

    found = [rule for rule, _ in binding]
    reasons = [rule.rule_out(period) for rule in _ADMISSION_RULES if rule not in found]
    reasons += [preemption.rule_out(period), unconstrained.rule_out_upstream(period)]
    ruled_out = [reason for reason in reasons if reason]
    return [_place(verdict, period, samples, ruled_out, notes) for verdict, samples in verdicts]


def _explain_waiting(period: Period) -> _Explained:
    """The steps that held something back, by the rule that explains each; None if no rule does."""
    explained: _Explained = defaultdict(list)
    for sample in period.samples:
        rule = next((rule for rule in _ADMISSION_RULES if rule.explains(period, sample)), None)
        if rule or period.holds_back(sample) or not sample.scheduled:
            explained[rule].append(sample)
    return explained


def _rank(explained: _Explained) -> list[tuple[AdmissionRule | None, list[Sample]]]:
    """Those with a fair share of the waiting, the largest first, and the unexplained last."""
    sizes = [len(samples) for samples in explained.values()]
    least = min(max(sizes), _SECOND_CAUSE_SHARE * sum(sizes))
    kept = [(rule, samples) for rule, samples in explained.items() if len(samples) >= least]
    return sorted(kept, key=lambda item: (item[0] is None, -len(item[1])))


def _typical(samples: list[Sample]) -> Sample:
    """A middling step under full load. Advice is sized from it, so it must not come from the drain."""
    full_load = median_high(sample.active for sample in samples)
    loaded = sorted(
        (s for s in samples if s.active >= full_load), key=lambda s: (s.scheduled, s.kv_blocks_used or 0)
    )
    return loaded[len(loaded) // 2]


def _seen(steps: int) -> str:
    return "one iteration seen" if steps == 1 else f"{steps:,} iterations seen"


def _place(
    verdict: Verdict, period: Period, samples: list[Sample] | None, ruled_out: list[str], notes: list[str]
) -> Finding:
    """`samples` are the steps in which the cause held; None when it describes the period as a whole."""
    total, sample = len(period.samples), _typical(samples or period.samples)
    basis = f"in {len(samples):,} of {total:,} loaded iterations" if samples and total > 1 else _seen(total)
    if period.level:
        basis += f" at concurrency {period.level.concurrency:,}"
    at = f"{period.log.source}:{sample.line}"
    if sample.iteration is not None:
        at += f", iteration {sample.iteration}"
    evidence = [period.curve.describe(), *notes] if period.curve else notes
    return _finding(verdict, basis, period.log.simulated, at=at, evidence=evidence, ruled_out=ruled_out)


def _finding(
    verdict: Verdict,
    basis: str,
    simulated: bool,
    *,
    at: str | None = None,
    evidence: list[str] | None = None,
    ruled_out: list[str] | None = None,
) -> Finding:
    return Finding(
        cause=verdict.cause,
        confidence=verdict.confidence,
        summary=verdict.summary + (" (simulated)" if simulated else ""),
        basis=basis,
        at=at,
        evidence=verdict.evidence + (evidence or []),
        ruled_out=ruled_out or [],
        knob=verdict.knob,
        fix=verdict.fix,
        confirm=verdict.confirm,
        simulated=simulated,
    )
