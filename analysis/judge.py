"""Run the rules over one period, and put their verdicts in order."""

import itertools

from batchscope.analysis import ceilings
from batchscope.analysis.period import Period
from batchscope.analysis.rules import (
    batch_size,
    client,
    compute,
    frontend,
    healthy,
    host,
    kv_pool,
    kv_reserved,
    preemption,
    prefill,
    stalled,
    static_batching,
    token_budget,
    undetermined,
)
from batchscope.analysis.rules.base import AdmissionRule, Verdict
from batchscope.records.finding import Cause
from batchscope.records.server_log import Sample

# Each takes the samples that it explains from those that are left. The pool comes after the limits that a
# step shows directly, as it is known partly by elimination.
_ADMISSION_RULES: tuple[AdmissionRule, ...] = (
    batch_size,
    token_budget,
    static_batching,
    kv_pool,
    compute,
    kv_reserved,
)
# Any server makes a burst of arrivals wait for a few steps. A limit binds when waiting is the rule.
_BINDING_SHARE_OF_STEPS = 0.5
_BINDING_SHARE = 0.3  # of snapshots, each of which stands for seconds; or of a few pasted steps
_SECOND_CAUSE_SHARE = 0.25  # of the samples in which requests waited
_NEW_ARRIVALS_SHARE = 0.1  # of the batch: so few in a snapshot's queue may just have come
_YIELD_TO_PREFILL = (Cause.TOKEN_BUDGET_CAP, Cause.COMPUTE_SATURATED, Cause.UNDETERMINED)
_Claims = list[tuple[AdmissionRule | None, list[Sample]]]


def judge(period: Period) -> list[Verdict]:
    """The most important first; never empty."""
    if stall := stalled.check(period):
        return [stall]
    claims = _claims(period)
    waiting_share = sum(len(samples) for _, samples in claims) / max(1, len(period.samples))
    least = _BINDING_SHARE_OF_STEPS if period.has_steps and period.is_long else _BINDING_SHARE
    limits = [_describe(period, *claim) for claim in _largest(claims)] if waiting_share >= least else []

    if thrash := preemption.check(period):
        limits.insert(0, thrash)
    elif static := static_batching.check_stated(period):
        limits = sorted(limits, key=lambda limit: limit.cause is not static.cause)
        limits.insert(bool(limits) and limits[0].cause is static.cause, static)
    elif limits and (futile := compute.check_futile(period, waiting_share)):
        for limit in limits:
            limit.evidence.append(
                "the device is full, so lifting this limit may cut TTFT but will hardly raise throughput"
            )
        limits.insert(0, futile)
    if (not limits or limits[0].cause in _YIELD_TO_PREFILL) and (interference := prefill.check(period)):
        limits = [interference]
    warned = [kv_pool.check_warnings(period), token_budget.check_warnings(period)]
    if warned[0] and period.dialect.waits_only_at_cap:  # there, a full pool fails requests
        limits.insert(0, warned[0])
    found = _distinct([*limits, *warned, frontend.check(period), host.check(period)])
    named = [verdict for verdict in found if verdict.cause is not Cause.UNDETERMINED]
    if named:
        return named
    return _without_a_limit(period, found, waiting_share)


def rule_out(period: Period, verdicts: list[Verdict]) -> list[str]:
    found = {verdict.cause for verdict in verdicts}
    if Cause.ENGINE_STALLED in found:
        return []
    reasons = [
        reason(period)
        for causes, reason in (
            ({Cause.BATCH_SIZE_CAP}, batch_size.rule_out),
            ({Cause.TOKEN_BUDGET_CAP, Cause.PREFILL_INTERFERENCE}, token_budget.rule_out),
            ({Cause.STATIC_BATCHING}, static_batching.rule_out),
            (set(ceilings.OF_THE_POOL), kv_pool.rule_out),
            ({Cause.PREEMPTION_THRASH}, preemption.rule_out),
            ({Cause.FRONTEND_SERIALIZED}, frontend.rule_out),
            ({Cause.FRONTEND_SERIALIZED, Cause.CLIENT_LIMITED}, client.rule_out),
        )
        if not causes & found
    ]
    return [reason for reason in reasons if reason]


def _without_a_limit(period: Period, unexplained: list[Verdict], waiting_share: float) -> list[Verdict]:
    """Settings speak where samples are silent or puzzling. Otherwise only one that costs at any load does."""
    if not unexplained and (crash := undetermined.crashed(period)):
        return [crash]
    curve, suspects = period.server.curve, ceilings.binding(period)
    queue = (
        None if period.counts_waiting and not period.server.log.partial else undetermined.long_queue(period)
    )
    if unexplained or queue or not period.samples:
        if curve and curve.still_climbs and not unexplained:
            suspects = []
        return (
            [ceiling.verdict for ceiling in suspects]
            or unexplained
            or [queue or undetermined.no_load(period)]
        )
    if upstream := client.check(period):
        return [upstream]
    if costly := [c.verdict for c in suspects if c.verdict.cause is Cause.HOST_BOUND]:
        return costly
    if full := compute.check(period):
        return [full]
    if not period.counts_waiting and not period.dialect.waits_only_at_cap:
        clients = period.server.intended_clients
        if clients is None or period.most_scheduled < 0.9 * clients:
            return [ceiling.verdict for ceiling in suspects] or [undetermined.no_queue_shown(period)]
    if curve and curve.flat:
        step_times = cost.describe() if (cost := compute.step_cost(period)) else None
        return [compute.check_curve(period) or undetermined.flat_without_waiting(step_times)]
    return [healthy.describe(period, waiting_share)]


def _claims(period: Period) -> _Claims:
    """The samples that held something back, by the rule that explains each; None if no rule does."""
    claims: _Claims = []
    left = _after_opening_burst(period)
    for rule in _ADMISSION_RULES:
        if taken := rule.claim(period, left):
            claims.append((rule, taken))
            ids = set(map(id, taken))
            left = [sample for sample in left if id(sample) not in ids]
    arrivals_share = 0 if period.has_steps else _NEW_ARRIVALS_SHARE
    if rest := [sample for sample in left if (sample.waiting or 0) > arrivals_share * sample.scheduled]:
        claims.append((None, rest))
    return claims


def _after_opening_burst(period: Period) -> list[Sample]:
    """A queue that soon emptied into the batch, which then ran all of it, was held back by nothing."""
    samples = period.samples
    waited = list(itertools.takewhile(lambda sample: sample.waiting, samples))
    after = samples[len(waited) :]
    if period.is_long or not waited or len(after) < 2 or any(sample.waiting for sample in after):
        return samples
    return after if after[0].scheduled >= 0.9 * max(sample.active for sample in waited) else samples


def _largest(claims: _Claims) -> _Claims:
    """Those with a fair share of the waiting, the largest first."""
    sizes = [len(samples) for _, samples in claims]
    least = min(max(sizes, default=0), max(2, _SECOND_CAUSE_SHARE * sum(sizes)))
    return sorted((claim for claim in claims if len(claim[1]) >= least), key=lambda claim: -len(claim[1]))


def _describe(period: Period, rule: AdmissionRule | None, samples: list[Sample]) -> Verdict:
    return (rule.describe if rule else undetermined.unexplained_wait)(period, samples)


def _distinct(verdicts: list[Verdict | None]) -> list[Verdict]:
    first: dict[Cause, Verdict] = {}
    for verdict in filter(None, verdicts):
        first.setdefault(verdict.cause, verdict)
    return list(first.values())
