"""Diagnose all the evidence: each server's logs and settings, a sweep's levels, and users' tables."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec import structs

from batchscope.analysis import ceilings
from batchscope.analysis.curve import Series, highest
from batchscope.analysis.judge import judge, rule_out
from batchscope.analysis.merge import merge
from batchscope.analysis.period import Period, typical
from batchscope.analysis.rules import curve_only, undetermined
from batchscope.analysis.rules.base import Verdict, counted
from batchscope.analysis.server import Server
from batchscope.analysis.timeline import Episode, episodes
from batchscope.records.finding import Cause, Finding
from batchscope.records.load import Level
from batchscope.records.server_log import ServerLog

_FAILING_SHARE = 0.1
_RANK = {Cause.ENGINE_STALLED: -1, Cause.COMPUTE_SATURATED: 2, Cause.UNDETERMINED: 3, Cause.HEALTHY: 4}
_MOST_PLACES = 4


@dataclass(frozen=True)
class Evidence:
    logs: list[ServerLog] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)
    tables: list[Series] = field(default_factory=list)
    clients: int | None = None  # as the user says


@dataclass
class _Report:
    """One engine's findings."""

    findings: list[Finding]
    is_loaded: bool
    shows_queue: bool

    @property
    def is_blank(self) -> bool:
        return self.findings[0].cause is Cause.UNDETERMINED and not self.shows_queue


def diagnose(evidence: Evidence) -> list[Finding]:
    """Findings, the most important first. Empty only if the evidence describes no server and no curve."""
    levels, tables = evidence.levels, evidence.tables
    series = Series.of(levels) if levels else tables[0] if len(tables) == 1 else None
    reports = [_report(found) for found in _judge_servers(evidence, series)]
    # An idle scrape, or lines with no queue in them, add nothing to a source that can tell.
    reports = [r for r in reports if not r.is_blank] or sorted(reports, key=lambda r: not r.is_loaded)
    reports.sort(key=lambda report: _RANK.get(report.findings[0].cause, int(not report.is_loaded)))
    findings = _without_repeats(reports)
    says_little = not any(r.is_loaded or r.findings[0].cause is not Cause.UNDETERMINED for r in reports)

    if levels:
        top, basis = highest(levels), "the clients' timings alone"
        if top.failed > _FAILING_SHARE * (top.failed + top.completed):
            failing = _finding(undetermined.failing(top), basis, top.simulated)
            return [failing, *(finding for finding in findings if finding.cause is not Cause.HEALTHY)]
        if says_little:
            verdict = curve_only.describe_sweep(min(levels, key=lambda level: level.concurrency), top, series)
            return [_of_curve(verdict, series, basis, top.simulated)]
    elif tables and (says_little or series is None):
        curves = [_of_curve(curve_only.describe(table), table, "a table alone", False) for table in tables]
        curves.sort(key=lambda finding: _RANK.get(finding.cause, 0))
        if not says_little:
            return findings + curves
        return [
            structs.replace(curves[0], next_limit=findings[0].next_limit if findings else None),
            *curves[1:],
        ]
    return findings


def _judge_servers(evidence: Evidence, series: Series | None) -> list[list[Episode]]:
    logs = merge(evidence.logs)
    clients = evidence.clients or (series.top.concurrency if series else None)
    curve = series.curve if series else None
    engines = Counter(
        (source, kind) for source, kind, _ in {(x.source, x.server, x.engine) for x in logs if x.samples}
    )
    servers = [Server(log, curve, clients, max(1, engines[log.source, log.server])) for log in logs]
    if not evidence.levels:
        return [episodes(server) for server in servers]
    # Logs are appended to, so one often holds the start before a fix beside the start that served the run.
    top = highest(evidence.levels)
    periods = [period for server in servers if (period := _during(server, top))]
    if not periods:
        for server in servers:
            if server.samples:
                server.log.notes.append(
                    "no step of this log falls in the run's highest level: it may be of another time or "
                    "server, or keep another clock. `diagnose sweep --server-log FILE` lines any log up"
                )
        return [episodes(server) for server in servers]
    if left_out := sum(bool(server.samples) for server in servers) - len(periods):
        periods[0].server.log.notes.append(
            f"left out: {counted(left_out, 'server start')} not logged during the run"
        )
    return [[Episode(period, judge(period))] for period in periods]


def _during(server: Server, level: Level) -> Period | None:
    samples = [
        s for s in server.samples if s.active and level.start_s <= (s.time_s or -1) <= level.full_load_end_s
    ]
    if not samples:
        return None
    events = [event for event in server.log.events if samples[0].line <= event.line <= samples[-1].line]
    return Period(server, samples, events, samples, level)


def _report(found: list[Episode]) -> _Report:
    findings: list[Finding] = []
    for episode in found:
        verdicts = episode.verdicts if episode is found[0] else episode.verdicts[:1]
        ruled_out = rule_out(episode.period, episode.verdicts)
        for verdict in verdicts:
            finding = _place(verdict, episode.period, ruled_out if verdict is verdicts[0] else [])
            if verdict is verdicts[0] and len(found) + len(episode.spans) > 1:
                finding = structs.replace(finding, time_share=episode.time_share, spans=episode.spans)
            if not findings:
                finding = structs.replace(finding, next_limit=ceilings.next_limit(episode.period, verdict))
            earlier = next(
                (index for index, other in enumerate(findings) if other.cause is finding.cause), None
            )
            if earlier is None:
                findings.append(finding)
            elif earlier:  # it was a second cause there, and leads here
                findings[earlier] = finding
    period = found[0].period
    return _Report(findings, bool(period.samples or period.events), period.counts_waiting)


def _place(verdict: Verdict, period: Period, ruled_out: list[str]) -> Finding:
    server, log = period.server, period.server.log
    at, basis = verdict.at, verdict.basis
    if basis is None and (samples := verdict.samples or period.samples):
        sample, total = typical(samples), max(len(period.samples), len(samples))
        noun = "iteration" if sample.iteration is not None else "sample"
        basis = f"one {noun} seen" if total == 1 else f"{total:,} {noun}s seen"
        if verdict.samples and total > 1:
            basis = f"in {len(samples):,} of {total:,} loaded {noun}s"
        if log.thinning > 1:
            basis += f", an even 1 in {log.thinning:,} of those logged"
        if period.level:
            basis += f" at concurrency {period.level.concurrency:,}"
        at = server.place(sample.line) + (
            "" if sample.iteration is None else f", iteration {sample.iteration}"
        )
    if log.engine and server.num_engines > 1:
        at = f"{at or log.source} ({log.engine})"
    notes = [server.curve.describe()] if server.curve else []
    finding = _finding(verdict, basis or "no load seen", log.simulated)
    evidence = finding.evidence + notes + log.notes
    return structs.replace(
        finding, at=at or log.source, server=log.server, evidence=evidence, ruled_out=ruled_out
    )


def _without_repeats(reports: list[_Report]) -> list[Finding]:
    """Engines and starts with one cause and one fix share a finding, which says where else it held."""
    kept: dict[tuple[Cause, str | None, str | None], Finding] = {}
    elsewhere: dict[tuple[Cause, str | None, str | None], list[str]] = {}
    for finding in (finding for report in reports for finding in report.findings):
        key = finding.cause, finding.server, finding.knob
        if kept.setdefault(key, finding) is not finding:
            elsewhere.setdefault(key, []).append(f"{finding.at} ({finding.summary})")
    for key, places in elsewhere.items():
        also = [f"also at {place}" for place in places[:_MOST_PLACES]]
        also += [f"and at {len(places) - _MOST_PLACES:,} more engines or starts"] * (
            len(places) > _MOST_PLACES
        )
        kept[key] = structs.replace(kept[key], evidence=kept[key].evidence + also)
    return list(kept.values())


def _of_curve(verdict: Verdict, series: Series | None, basis: str, simulated: bool) -> Finding:
    if series and series.curve:
        verdict.evidence.append(series.curve.describe())
    if series and series.name:
        verdict.summary += f" ({series.name})"
    return structs.replace(_finding(verdict, basis, simulated), at=series.place if series else None)


def _finding(verdict: Verdict, basis: str, simulated: bool) -> Finding:
    return Finding(
        cause=verdict.cause,
        confidence=verdict.confidence,
        summary=verdict.summary + (" (simulated)" if simulated else ""),
        basis=basis,
        evidence=verdict.evidence,
        knob=verdict.knob,
        value=verdict.value,
        fix=verdict.fix,
        confirm=verdict.confirm,
        simulated=simulated,
    )
