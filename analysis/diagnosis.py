"""Diagnose all the evidence: each server's logs and settings, a sweep's levels, and users' tables."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from batchscope.analysis import ceilings, changes
from batchscope.analysis.clocks import FIRST_DATED_S, line_up
from batchscope.analysis.curve import Series, highest
from batchscope.analysis.gain.logged import Logged
from batchscope.analysis.gain.observed import Observed
from batchscope.analysis.gain.predict import Pricer
from batchscope.analysis.judge import rule_out
from batchscope.analysis.merge import merge
from batchscope.analysis.period import Period, typical
from batchscope.analysis.readers.results.curves import Imported
from batchscope.analysis.rules import client, curve_only, timelines, undetermined
from batchscope.analysis.rules.base import Verdict
from batchscope.analysis.run_periods import judge_level
from batchscope.analysis.server import Server
from batchscope.analysis.timeline import NO_FAULT, Episode, episodes
from batchscope.perf.hints import Hints
from batchscope.records.finding import Cause, Confidence, Finding
from batchscope.records.imported import ImportedRun
from batchscope.records.load import Failure, Level
from batchscope.records.server_log import ServerKind, ServerLog

_RANK = {Cause.ENGINE_STALLED: -1, Cause.COMPUTE_SATURATED: 2, Cause.UNDETERMINED: 3, Cause.HEALTHY: 4}
_MOST_PLACES = 4
_FEWEST_LINED_UP = 3  # samples
_FAIL_REQUESTS = (Cause.ENGINE_STALLED, Cause.FRONTEND_SERIALIZED)


@dataclass(frozen=True)
class Evidence:
    logs: list[ServerLog] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)
    tables: list[Series] = field(default_factory=list)
    clients: int | None = None  # as the user says
    server: ServerKind | None = None  # that a sweep found
    tool: str | None = None  # that measured the levels, if they are from its result file
    hints: Hints = field(default_factory=Hints)
    prefix_tokens: int = 0  # that the levels' prompts share

    def pricer(
        self, cause: Cause, period: Period | None, level: Level | None = None, logged: Sequence[Period] = ()
    ) -> Pricer:
        """A level stands for a period in which nothing was seen, and a server's log for its lone scrape."""
        evictions_each = 0.0
        if period and (period.level or not period.samples) and self.levels:
            level = period.level or highest(self.levels)
        elif period and period.server.log.is_scraped and len(period.samples) == 1:
            same = [each for each in logged if each.server.log.server is period.server.log.server]
            evictions_each = Logged(period).evictions_each()
            period = same[0] if len(same) == 1 else period
        is_cached = not period or period.settings.prefix_cache is not False
        observed = Observed(
            period=period,
            level=level,
            levels=self.levels,
            table=self.tables[0] if len(self.tables) == 1 else None,
            is_front_end=cause is Cause.FRONTEND_SERIALIZED,
            evictions_each=evictions_each,
            shared_tokens=self.prefix_tokens * is_cached,
        )
        return Pricer(observed, self.hints)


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
    if invalid := [level for level in evidence.levels if not level.valid]:
        valid = [level for level in evidence.levels if level.valid]
        if evidence.tool:
            verdict, basis = client.undelivered_by(evidence.tool, invalid), f"{evidence.tool}'s own figures"
        else:
            verdict, basis = client.undelivered(invalid), "the generator's own audit"
        undelivered = _finding(verdict, basis, invalid[0].simulated)
        gain = evidence.pricer(verdict.cause, None, highest(invalid)).price([verdict])
        undelivered = structs.replace(undelivered, predicted_gain=gain)
        others = diagnose(replace(evidence, levels=valid)) if valid else []
        return [undelivered, *(f for f in others if f.cause not in NO_FAULT)]
    levels, tables = evidence.levels, evidence.tables
    series = Series.of(levels) if levels else tables[0] if len(tables) == 1 else None
    judged = _judge_servers(evidence, series)
    logged = [
        period for found in judged if (period := found[0].period).samples and not period.server.log.is_scraped
    ]
    reports = [_report(found, evidence, logged) for found in judged]
    # An idle scrape, or lines with no queue in them, add nothing to a source that can tell.
    reports = [r for r in reports if not r.is_blank] or sorted(reports, key=lambda r: not r.is_loaded)
    reports.sort(key=lambda report: _RANK.get(report.findings[0].cause, int(not report.is_loaded)))
    findings = _without_repeats(reports)
    says_little = not any(r.is_loaded or r.findings[0].cause is not Cause.UNDETERMINED for r in reports)

    if levels:
        is_observed = any(report.is_loaded for report in reports)
        findings = _with_timings(evidence, series, [] if says_little else findings, is_observed)
        findings = _with_overload(findings, highest(levels))
        return list(map(_as_simulated, findings)) if any(level.simulated for level in levels) else findings
    if tables and (says_little or series is None):
        curves = [_of_curve(curve_only.describe(table), table, "a table alone", False) for table in tables]
        curves.sort(key=lambda finding: _RANK.get(finding.cause, 0))
        if not says_little:
            return findings + curves
        return [
            structs.replace(curves[0], next_limit=findings[0].next_limit if findings else None),
            *curves[1:],
        ]
    return findings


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
    found.sort(key=lambda findings: _RANK.get(findings[0].cause, 0))
    return [finding for findings in found for finding in findings]


def with_notes(findings: list[Finding], notes: list[str]) -> list[Finding]:
    return [structs.replace(first, evidence=first.evidence + notes) for first in findings[:1]] + findings[1:]


def _with_overload(findings: list[Finding], top: Level) -> list[Finding]:
    """A backlog that grows may have met no limit of the scheduler's yet, and is not healthy."""
    if not top.overloaded or findings[0].cause is not Cause.HEALTHY:
        return findings
    overloaded = _finding(undetermined.overloaded(top), "the clients' timings", top.simulated)
    return [overloaded, *(each for each in findings if each.cause is not Cause.HEALTHY)]


def _as_simulated(finding: Finding) -> Finding:
    """Settings, or a log that does not say so, are of the simulator if the levels are."""
    summary = finding.summary + " (simulated)" * (not finding.simulated)
    return structs.replace(finding, summary=summary, simulated=True)


def _of_import(finding: Finding, run: ImportedRun, name: str) -> Finding:
    origin = [f"the load is {run.tool}'s, from {run.source}"] * (finding.at not in (None, run.source))
    return structs.replace(
        finding,
        summary=finding.summary + name,
        at=finding.at or run.source,
        evidence=finding.evidence + origin,
    )


def _with_timings(
    evidence: Evidence, series: Series | None, findings: list[Finding], is_observed: bool
) -> list[Finding]:
    """Add what a sweep's clients saw to what the server showed."""
    top, basis = highest(evidence.levels), "the clients' timings alone"
    if top.is_failing and not top.unfinished:  # how that ended has a finding of its own
        failing = _finding(undetermined.failing(top, evidence.tool), basis, top.simulated)
        # Requests that are refused for what they ask never reach the engine, whatever the front end does.
        are_refused = 2 * top.failures.get(Failure.REFUSED, 0) > top.failed
        misread = (
            (Cause.HEALTHY, Cause.FRONTEND_SERIALIZED, Cause.CLIENT_LIMITED)
            if are_refused
            else (Cause.HEALTHY,)
        )
        faults = [failing, *(finding for finding in findings if finding.cause not in misread)]
        return sorted(faults, key=lambda finding: finding.cause not in _FAIL_REQUESTS)
    lightest = min(evidence.levels, key=lambda level: level.concurrency)
    verdict = timelines.describe(lightest, top, series, evidence.server, evidence.tool)
    if not findings or (not is_observed and verdict.cause in (Cause.HEALTHY, Cause.COMPUTE_SATURATED)):
        gain = evidence.pricer(verdict.cause, None, top).price([verdict])
        timed = _of_curve(verdict, series, basis, top.simulated)
        return [structs.replace(timed, predicted_gain=gain), *findings]
    first = structs.replace(findings[0], evidence=[*findings[0].evidence, timelines.describe_batch(top)])
    if not is_observed and verdict.cause is Cause.BATCH_SIZE_CAP:
        both = "from settings, and a queue in the clients' timings"
        first = structs.replace(first, confidence=Confidence.LIKELY, basis=both)
    return [first, *findings[1:]]


def _judge_servers(evidence: Evidence, series: Series | None) -> list[list[Episode]]:
    logs = merge(evidence.logs)
    clients = evidence.clients or (series.top.concurrency if series else None)
    curve = series.curve if series else None
    engines = Counter(
        (source, kind) for source, kind, _ in {(x.source, x.server, x.engine) for x in logs if x.samples}
    )
    servers = [Server(log, curve, clients, max(1, engines[log.source, log.server])) for log in logs]
    if evidence.levels and (not evidence.tool or _logged_during(logs, highest(evidence.levels))):
        return judge_level(servers, highest(evidence.levels))
    return [episodes(server) for server in servers]


def _logged_during(logs: list[ServerLog], level: Level) -> bool:
    """Another tool's file may have no clock."""
    return level.start_s >= FIRST_DATED_S and any(
        sum(bool(s.active) and level.start_s <= (s.time_s or 0) <= level.full_load_end_s for s in log.samples)
        >= _FEWEST_LINED_UP
        for log in logs
    )


def _report(found: list[Episode], evidence: Evidence, logged: list[Period]) -> _Report:
    findings: list[Finding] = []
    for episode in found:
        verdicts = episode.verdicts if episode is found[0] else episode.verdicts[:1]
        ruled_out = rule_out(episode.period, episode.verdicts)
        pricer = evidence.pricer(verdicts[0].cause, episode.period, logged=logged)
        for number, verdict in enumerate(verdicts, 1):
            finding = _place(verdict, episode.period, ruled_out if verdict is verdicts[0] else [])
            leads = verdict is verdicts[0]
            finding = structs.replace(finding, predicted_gain=pricer.price(verdicts[:number]))
            if leads and len(found) + len(episode.spans) > 1:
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
    if verdict.change:
        change, line = changes.completed(verdict.change, log.server, log.settings), log.settings.command
        command = changes.corrected(line, change, log.server) if line else None
        finding = structs.replace(finding, change=change, command=command)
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
        change=verdict.change,
        confirm=verdict.confirm,
        simulated=simulated,
    )
