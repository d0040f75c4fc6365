"""Diagnose all the evidence, and put the findings of its engines, loads and curves in one order."""

from collections import defaultdict
from dataclasses import replace

from msgspec import structs

from batchscope.analysis.causes.base import MAJOR
from batchscope.analysis.diagnosis.judge import Judgement
from batchscope.analysis.diagnosis.no_fault import undetermined
from batchscope.analysis.diagnosis.rank import as_finding, rank, unpriced
from batchscope.analysis.diagnosis.timeline import (
    NO_FAULT,
    JoinedWindows,
    join_by_cause,
    join_spans,
    verdict_of,
)
from batchscope.analysis.evidence.clocks import line_up
from batchscope.analysis.evidence.gather import Evidence, gather
from batchscope.analysis.evidence.window import Window
from batchscope.analysis.formats.load_tools.curves import Imported
from batchscope.analysis.stats.curve import highest, load_of
from batchscope.perf.hints import Hints
from batchscope.records.finding import Cause, Confidence, Finding
from batchscope.records.imported import ImportedRun
from batchscope.records.load import Failure, Level
from batchscope.records.server_log import ServerKind, ServerLog

_FIRST = (Cause.ENGINE_STALLED, Cause.REPLICA_IMBALANCE)
_LAST = (Cause.COMPUTE_SATURATED, Cause.UNDETERMINED, Cause.HEALTHY)
_FAIL_REQUESTS = (Cause.ENGINE_STALLED, Cause.FRONTEND_SERIALIZED)
_MOST_PLACES = 4


def diagnose(evidence: Evidence) -> list[Finding]:
    """Findings, the most important first. Empty only if the evidence describes no server and no curve."""
    if invalid := [level for level in evidence.levels if not level.valid]:
        (window,) = gather(replace(evidence, logs=[], tables=[]), highest(invalid))[0]
        more = [f"{len(invalid) - 1:,} more of the levels are invalid"] * (len(invalid) > 1)
        valid = [level for level in evidence.levels if level.valid]
        others = diagnose(replace(evidence, levels=valid)) if valid else []
        return with_notes(rank(Judgement(window)), more) + [
            each for each in others if each.cause not in NO_FAULT
        ]
    engines = gather(evidence)
    joined = list(map(join_by_cause, engines))
    priced = _worth_pricing([each for found in joined for each in found])
    reports = [
        (_of_engine(found, priced), max(windows, key=lambda x: x.mean_active))
        for found, windows in zip(joined, engines, strict=True)
    ]
    # An idle scrape, or lines with no queue in them, add nothing to a source that can tell.
    telling = [
        (found, x)
        for found, x in reports
        if found[0].cause is not Cause.UNDETERMINED
        or x.counts_waiting
        or (x.context.series and x.context.series.name)
    ]
    reports = telling or sorted(reports, key=lambda report: not report[1].samples)
    reports.sort(
        key=lambda report: _order(report[0][0], is_observed=bool(report[1].samples or report[1].events))
    )
    findings = _without_repeats([each for found, _ in reports for each in found])
    findings.sort(
        key=lambda finding: (
            _LAST.index(finding.cause) + 1 if finding.cause in _LAST and finding.replicas else 0
        )
    )
    if evidence.levels:
        findings = _with_failures(
            findings + _of_lighter_levels(evidence, findings), reports[0][1], highest(evidence.levels)
        )
    return _healthy_last(findings)


def _order(finding: Finding, *, is_observed: bool = True) -> tuple[int, bool, float]:
    """Of engines and curves, by the finding that leads each."""
    if finding.cause in _LAST:
        return len(_FIRST) + 1 + _LAST.index(finding.cause), False, 0
    ratio = finding.predicted_gain and finding.predicted_gain.throughput_ratio
    share = finding.time_share or 1
    is_first = finding.cause is Cause.ENGINE_STALLED or (finding.cause in _FIRST and share >= MAJOR)
    place = _FIRST.index(finding.cause) if is_first else len(_FIRST)
    return place, not is_observed, -share * (1 - 1 / ((ratio and ratio.best) or 1)) if ratio else 1


def _healthy_last(findings: list[Finding]) -> list[Finding]:
    """Beside a fault, it does not ask for more clients."""
    others = [each for each in findings if each.cause is not Cause.HEALTHY]
    healthy = [each for each in findings if each.cause is Cause.HEALTHY]
    return others + [
        structs.replace(each, fix="nothing at this load") if others else each for each in healthy
    ]


def _worth_pricing(every: list[JoinedWindows]) -> set[int]:
    """The ids of the few worst with each set of faults. The others only add to their findings."""
    alike = defaultdict(list)
    for each in every:
        judgement = each.judgement
        faults = [_kind_of(as_finding(x)) for x in judgement.faults or [verdict_of(judgement)]]
        series = judgement.window.context.series
        alike[series and series.name, *faults].append(each)
    for same in alike.values():
        same.sort(key=lambda each: -(each.time_share or 1) * each.judgement.window.mean_active)
    return {id(each) for same in alike.values() for each in same[:_MOST_PLACES]}


def _of_engine(found: list[JoinedWindows], priced: set[int]) -> list[Finding]:
    """A fault that held for some of the time gains only for that time."""
    reports = []
    for joined in found:
        first, *others = (rank if id(joined) in priced else unpriced)(joined.judgement)
        reports.append([structs.replace(first, time_share=joined.time_share, spans=joined.spans), *others])

    def worth(report: list[Finding]) -> tuple[bool, bool, float]:
        first = report[0]
        if first.cause in _LAST or (first.cause is Cause.ENGINE_STALLED and report is reports[0]):
            return first.cause in _LAST, first.cause in NO_FAULT, -1
        lost = sum(part.share for part in first.breakdown if part.part == first.cause)
        return False, False, -(first.time_share or 0) * (lost or 0.5)

    leading, *later = sorted(reports, key=worth)
    causes = {report[0].cause for report in later}
    return [
        leading[0],
        *(each for each in leading[1:] if each.cause not in causes),
        *(report[0] for report in later),
    ]


def _of_lighter_levels(evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    """A fault may hold at one load and not at the highest, as a batch size with no CUDA graph does."""
    known, added = {each.cause for each in findings}, []
    top = highest(evidence.levels)
    if not any(log.samples for log in evidence.logs):
        return []
    lighter = [level for level in evidence.levels if 1 < level.concurrency < top.concurrency]
    for level in reversed(lighter[-_MOST_PLACES:]):
        for window, *_ in gather(evidence, level):
            judgement = Judgement(window)
            sure = [x for x in judgement.faults if x.assessment.confidence is Confidence.CERTAIN]
            if (
                window.level
                and window.level.start_s == level.start_s
                and any(x.cause not in known for x in sure)
            ):
                added += [each for each in rank(judgement) if each.cause not in (*known, *_LAST)]
                known |= {each.cause for each in added}
    return added


def _with_failures(findings: list[Finding], window: Window, top: Level) -> list[Finding]:
    if not top.is_failing or top.unfinished:  # how that ended has a finding of its own
        return findings
    where = f"{window.context.tool}'s output" if window.context.tool else "the run folder's requests.jsonl"
    verdict = undetermined(
        window,
        f"{top.failed:,} of {top.sent:,} requests failed at {load_of(top)}",
        f"read the errors in {where}; the curve means little until they are gone",
        [],
        *(f"{kind}: {count:,}" for kind, count in top.failures.items()),
    )
    failing = structs.replace(as_finding(verdict), basis="the clients' timings alone")
    # Requests that are refused for what they ask never reach the engine, whatever the front end does.
    misread = [Cause.HEALTHY, Cause.UNDETERMINED]
    if 2 * top.failures.get(Failure.REFUSED, 0) > top.failed:
        misread += [Cause.FRONTEND_SERIALIZED, Cause.CLIENT_LIMITED]
    kept = [
        each
        for each in findings
        if each.cause not in misread
        and not (window.is_from_clients and each.confidence is Confidence.POSSIBLE)
    ]
    return sorted([failing, *kept], key=lambda finding: finding.cause not in _FAIL_REQUESTS)


def diagnose_curves(
    curves: list[Imported], logs: list[ServerLog], clients: int | None, hints: Hints
) -> list[Finding]:
    """Each of other tools' curves, beside what the server showed. The most important first."""
    found = []
    for curve in curves:
        run, own = curve.run, [log for log in logs if len(curves) == 1 or not curve.is_other_server(log)]
        kinds = {log.server for log in own} - {ServerKind.ANY}
        server = curve.server or (kinds.pop() if len(kinds) == 1 else None)
        own, unmatched = line_up(own, run.levels)
        evidence = Evidence(
            [*curve.logs, *own], run.levels, [], clients, server, run.tool, hints.or_model(run.model)
        )
        findings = diagnose(evidence)
        findings = with_notes(findings, unmatched)
        name = f" ({curve.name})" * (len(curves) > 1)
        found.append([_of_import(finding, run, name) for finding in findings])
    found.sort(key=lambda findings: _order(findings[0]))
    return _healthy_last([finding for findings in found for finding in findings])


def with_notes(findings: list[Finding], notes: list[str]) -> list[Finding]:
    return [
        structs.replace(first, evidence=first.evidence + notes, warnings=first.warnings + notes)
        for first in findings[:1]
    ] + findings[1:]


def _of_import(finding: Finding, run: ImportedRun, name: str) -> Finding:
    origin = [f"the load is {run.tool}'s, from {run.source}"] * (finding.at not in (None, run.source))
    return structs.replace(
        finding,
        summary=finding.summary + name,
        at=finding.at or run.source,
        evidence=finding.evidence + origin,
    )


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """Engines and starts with one cause and one fix share a finding, which says where else it held."""
    alike = defaultdict(list)
    for finding in findings:
        alike[_kind_of(finding), finding.summary * (not finding.server and not finding.replica)].append(
            finding
        )
    everyone = {name for finding in findings for name in finding.replicas}
    return [_as_one(same, everyone) if same[1:] else same[0] for same in alike.values()]


def _kind_of(finding: Finding) -> object:
    """An imbalance has no knob of its own, and is of speed or of routing."""
    return (
        finding.cause,
        finding.server,
        finding.knob,
        finding.cause is Cause.REPLICA_IMBALANCE and finding.confirm,
    )


def _as_one(same: list[Finding], everyone: set[str]) -> Finding:
    first, *others = sorted(same, key=lambda finding: not (finding.predicted_gain or finding.breakdown))
    also = [f"also at {each.at} ({each.summary})" for each in others[:_MOST_PLACES]]
    if len(others) > _MOST_PLACES:
        also.append(f"and at {len(others) - _MOST_PLACES:,} more engines or starts")
    replicas = list(dict.fromkeys(name for each in (first, *others) for name in each.replicas))
    is_of_all = len(replicas) > 1 and (first.cause in NO_FAULT or set(replicas) == everyone)
    spans = [span for each in same for span in each.spans]
    return structs.replace(
        first,
        evidence=first.evidence + also,
        replica=None if is_of_all and first.cause is not Cause.REPLICA_IMBALANCE else first.replica,
        replicas=replicas,
        spans=join_spans(spans) if all(span.start_s for span in spans) else first.spans,
    )
