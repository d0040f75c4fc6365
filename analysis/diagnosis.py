"""Run the rules over the evidence, and rank what they find."""

from collections import defaultdict

from batchscope.analysis.curve import Curve
from batchscope.analysis.period import Period
from batchscope.analysis.rules import (
    batch_size,
    compute,
    curve_only,
    kv_pool,
    preemption,
    static_batching,
    token_budget,
    unconstrained,
    undetermined,
)
from batchscope.analysis.rules.base import AdmissionRule, Verdict
from batchscope.analysis.servers import DIALECTS
from batchscope.records.finding import Cause, Finding
from batchscope.records.load import Level
from batchscope.records.server_log import Sample, ServerLog

# The first that explains a step takes it. The KV pool is last, as it is known partly by elimination.
_ADMISSION_RULES: tuple[AdmissionRule, ...] = (batch_size, token_budget, static_batching, kv_pool)
# Any server makes a burst of arrivals wait for a few steps. A limit binds when waiting is the rule.
_BINDING_SHARE = 0.3
_SECOND_CAUSE_SHARE = 0.25  # of the steps in which requests waited
_FAILING_SHARE = 0.1
_Explained = dict[AdmissionRule | None, list[Sample]]
_RANK_LAST = {Cause.COMPUTE_SATURATED: 1, Cause.UNDETERMINED: 2, Cause.HEALTHY: 3}


def diagnose(logs: list[ServerLog], levels: list[Level]) -> list[Finding]:
    """Findings, the most important first. There must be a log or a level."""
    per_log = [_diagnose_log(log, levels) for log in logs]
    per_log.sort(key=lambda findings: _RANK_LAST.get(findings[0].cause, 0))
    findings = [finding for findings in per_log for finding in findings]
    if not levels:
        return findings
    top, curve = max(reversed(levels), key=lambda level: level.concurrency), Curve.of(levels)
    basis, evidence = "the clients' timings alone", [curve.describe()] if curve else []
    if not logs:
        findings = [_finding(curve_only.describe(top, curve), basis, top.simulated, evidence=evidence)]
    if top.failed > _FAILING_SHARE * (top.failed + top.completed):
        failing = _finding(undetermined.failing(top), basis, top.simulated)
        findings = [failing, *(finding for finding in findings if finding.cause is not Cause.HEALTHY)]
    return findings


def _diagnose_log(log: ServerLog, levels: list[Level]) -> list[Finding]:
    period = Period.loaded(log, levels)
    if period is None or log.settings.pipelined:
        verdict = undetermined.pipelined() if period else undetermined.idle(DIALECTS[log.server])
        return [_finding(verdict, _seen(len(log.samples)), log.simulated, at=log.source)]

    explained = _explain_waiting(period)
    waiting_share = sum(map(len, explained.values())) / len(period.samples)
    binding = _rank(explained) if waiting_share >= _BINDING_SHARE else []

    verdicts: list[tuple[Verdict, list[Sample] | None]] = []
    if thrash := preemption.check(period):
        verdicts.append((thrash, [sample for sample in period.samples if sample.paused]))
    elif binding and (cost := compute.step_cost(period)) and compute.outweighs(cost, waiting_share):
        verdicts.append((compute.describe(period, cost), None))
    for rule, samples in binding:
        describe = rule.describe if rule else undetermined.unexplained_wait
        verdicts.append((describe(period, _typical(samples)), samples))
    if not verdicts:
        verdicts.append((unconstrained.describe(period, _typical(period.samples), waiting_share), None))

    found = [rule for rule, _ in binding]
    reasons = [rule.rule_out(period) for rule in _ADMISSION_RULES if rule not in found]
    reasons += [preemption.rule_out(period), unconstrained.rule_out_upstream(period)]
    ruled_out = [reason for reason in reasons if reason]
    return [_place(verdict, period, samples, ruled_out) for verdict, samples in verdicts]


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
    return sorted(samples, key=lambda sample: (sample.scheduled, sample.kv_blocks_used or 0))[
        len(samples) // 2
    ]


def _seen(steps: int) -> str:
    return "one iteration seen" if steps == 1 else f"{steps:,} iterations seen"


def _place(verdict: Verdict, period: Period, samples: list[Sample] | None, ruled_out: list[str]) -> Finding:
    """`samples` are the steps in which the cause held; None when it describes the period as a whole."""
    total, sample = len(period.samples), _typical(samples or period.samples)
    basis = f"in {len(samples):,} of {total:,} loaded iterations" if samples and total > 1 else _seen(total)
    if period.level:
        basis += f" at concurrency {period.level.concurrency:,}"
    at = f"{period.log.source}:{sample.line}"
    if sample.iteration is not None:
        at += f", iteration {sample.iteration}"
    evidence = [period.curve.describe()] if period.curve else []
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
