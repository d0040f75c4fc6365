"""A sweep that ended early: the figures of its last level, and how that level ended."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from batchscope.analysis.causes.engine_stalled import FIX as STALL_FIX
from batchscope.analysis.diagnosis.findings import diagnose, with_notes
from batchscope.analysis.diagnosis.timeline import NO_FAULT
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.stats.curve import load_of
from batchscope.analysis.stats.levels import summarize_level
from batchscope.analysis.stats.tally import Tally
from batchscope.records.finding import Cause, Confidence, Finding
from batchscope.records.load import Audit, Failure, Level, Plan, RequestRecord
from batchscope.records.slo import Slo

UNFINISHED_MARK = " (unfinished sweep)"


@dataclass(frozen=True)
class Unfinished:
    number: int  # in the sweep, from 1
    level: Level | None  # None if no request completed
    outage: Counter[Failure]  # the requests that failed after the last one that completed
    start_s: float
    served_s: float  # until that one
    simulated: bool

    @classmethod
    def of(
        cls,
        plan: Plan,
        records: Callable[[], Iterator[RequestRecord]],
        slo: Slo | None,
        *,
        simulated: bool,
        earlier: Iterable[RequestRecord] = (),
    ) -> "Unfinished":
        """The figures are of the time before the outage. With no load planned, the clients are counted."""
        whole, served, outage = Tally(), Tally(), Counter[Failure]()
        for record in records():
            whole.add(record)
        every = whole.columns()
        start_s = float(every.start_s.min())
        last_s = float(every.end_s[every.done].max(initial=start_s))
        last_sent_s = float(every.start_s[every.done].max(initial=0))
        for record in records():
            if record.failure and (record.end_s > last_s or record.start_s > last_sent_s):
                outage[record.failure] += 1
            else:
                served.add(record)
        if served.completed and outage == {Failure.HTTP_ERROR: 1}:  # a stop may come just after any error
            outage.clear()
        if not served.completed:
            return cls(plan.level + 1, None, outage, start_s, 0.0, simulated)
        clients = len(np.unique(served.columns().client))
        if not (plan.concurrency or plan.rate or plan.speedup):
            plan = structs.replace(plan, concurrency=clients)
        level = summarize_level(plan, served, records(), Audit(), slo, simulated=simulated, earlier=earlier)
        if clients < (plan.concurrency or 0):  # the others' requests were in flight, and left no record
            level = structs.replace(level, steady=False, valid=True, audit=Audit())
        level = structs.replace(
            level,
            unfinished=True,
            failed=whole.failures.total(),
            failures=dict(whole.failures),
            goodput=level.goodput and structs.replace(level.goodput, meets_slo=False),
        )
        return cls(plan.level + 1, level, outage, start_s, last_s - start_s, simulated)


def diagnose_unfinished(evidence: Evidence, last: Unfinished) -> list[Finding]:
    """`evidence` has the finished levels. The last joins them if it lasted long enough to be judged."""
    is_judged = last.level is not None and (last.level.steady or last.level.overloaded)
    levels = [*evidence.levels, *([last.level] if last.level and is_judged else [])]
    findings = diagnose(replace(evidence, levels=levels)) if levels else []
    # A level's own window ends where its requests stopped completing, and so leaves out how it ended.
    since = [
        structs.replace(
            log,
            samples=[sample for sample in log.samples if (sample.time_s or last.start_s) >= last.start_s],
        )
        for log in evidence.logs
    ]
    at_the_end = [
        finding
        for finding in diagnose(Evidence(since, server=evidence.server, hints=evidence.hints))
        if finding.cause is Cause.ENGINE_STALLED or not (is_judged or finding.cause in NO_FAULT)
    ]
    ended = _describe_end(last)
    if last.outage:
        findings = [ended, *(each for each in findings + at_the_end if each.cause is not Cause.HEALTHY)]
    elif findings := findings + at_the_end:
        findings = marked_unfinished(findings, ended.summary)
    # Of two with one cause, the one that the server's side shows says more.
    stalled = [each for each in findings if each.cause is Cause.ENGINE_STALLED][-1:]
    causes = [each.cause for each in findings]
    others = [x for at, x in enumerate(findings) if x.cause not in (Cause.ENGINE_STALLED, *causes[:at])]
    return stalled + others or [ended]


def marked_unfinished(findings: list[Finding], note: str) -> list[Finding]:
    first, *others = with_notes(findings, [note])
    return [structs.replace(first, summary=first.summary + UNFINISHED_MARK), *others]


def with_hangs(findings: list[Finding], levels: list[Level]) -> list[Finding]:
    """A server that hung and then went on is not healthy, whatever the rest of the level shows."""
    hung = next((level for level in levels if level.audit and level.audit.hung), None)
    if not (hung and hung.audit) or any(each.cause is Cause.ENGINE_STALLED for each in findings):
        return findings
    stalled = Finding(
        cause=Cause.ENGINE_STALLED,
        confidence=Confidence.POSSIBLE,
        summary=f"at {load_of(hung)}, {hung.audit.hung:,} of the requests timed out while no token came to "
        "any client" + " (simulated)" * hung.simulated,
        basis="the clients' timings alone",
        evidence=["the server served later requests, so it recovered, or it lost only these"],
        fix=STALL_FIX,
        simulated=hung.simulated,
    )
    return [stalled, *(each for each in findings if each.cause is not Cause.HEALTHY)]


def _describe_end(last: Unfinished) -> Finding:
    failed, completed = last.outage.total(), last.level.completed if last.level else 0
    is_hang = 2 * last.outage[Failure.TIMEOUT] > failed
    place = f"{last.served_s:,.1f} s into level {last.number}, after {completed:,} completed requests"
    place = place if completed else f"at the start of level {last.number}"
    if failed:
        summary = f"the server {'hung' if is_hang else 'stopped serving'} {place}"
        fix = "read the errors in the run folder's requests.jsonl, and the end of the server's log"
    else:
        summary = f"the sweep was stopped {place}, or still runs"
        fix = "go on with `diagnose sweep --resume`"
    return Finding(
        cause=Cause.ENGINE_STALLED if is_hang else Cause.UNDETERMINED,
        confidence=Confidence.LIKELY if is_hang else Confidence.POSSIBLE,
        summary=summary + " (simulated)" * last.simulated,
        basis="the requests of that unfinished level",
        evidence=[f"failed from then on, as {kind}: {count:,}" for kind, count in last.outage.items()],
        fix=STALL_FIX if is_hang else fix,
        simulated=last.simulated,
    )
