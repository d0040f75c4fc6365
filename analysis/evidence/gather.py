"""Turn all that was given into windows: logs, metrics, settings, a sweep's levels and tables alike."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean

from msgspec import structs

from batchscope.analysis.evidence.fleet import fleets_of
from batchscope.analysis.evidence.merge import merge
from batchscope.analysis.evidence.rates import Rates
from batchscope.analysis.evidence.replica import STEADY, Replica
from batchscope.analysis.evidence.steps import hit_rate_under
from batchscope.analysis.evidence.stretches import windows_of
from batchscope.analysis.evidence.timings import implied_sample
from batchscope.analysis.evidence.window import NEAR, Context, Window
from batchscope.analysis.stats.curve import Series, highest
from batchscope.perf.hints import Hints
from batchscope.records.load import Level
from batchscope.records.server_log import FIRST_DATED_S, ServerKind, ServerLog
from batchscope.records.server_settings import Origin, Precedence
from batchscope.records.slo import Slo

_FEWEST_SCRAPES = 3  # in a level: one or two may catch only a burst of arrivals


@dataclass(frozen=True)
class Evidence:
    logs: list[ServerLog] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)
    tables: list[Series] = field(default_factory=list)
    clients: int | None = None  # as the user says
    server: ServerKind | None = None  # that a sweep found
    tool: str | None = None  # that measured the levels, if they are from its result file
    hints: Hints = field(default_factory=Hints)
    prefix_tokens: int | None = None  # that the levels' prompts share
    slo: Slo | None = None


def gather(evidence: Evidence, level: Level | None = None) -> list[list[Window]]:
    """The windows of each engine, under that level's load or else the highest."""
    replicas = list(
        map(
            Replica,
            merge(
                [*evidence.logs, *_of_the_load(evidence)],
                evidence.server,
                is_loaded=bool(evidence.levels or evidence.tables),
            ),
        )
    )
    level = level or (highest(evidence.levels) if evidence.levels else None)
    levels = [each for each in evidence.levels if level and each.concurrency <= level.concurrency]
    population = level.concurrency if level and level.thinking else None
    if level and population:  # a lighter level that is often idle tells nothing of a request's speed
        lighter = [_in_flight(x) for x in levels if x is not level and x.concurrency - x.thinking > NEAR]
        level = _in_flight(level)
        levels = [*(each for each in lighter if each.concurrency < level.concurrency), level]
    series = Series.of(levels) if levels else evidence.tables[0] if len(evidence.tables) == 1 else None
    whole = Context(
        level=level,
        levels=levels,
        population=population,
        of_turns=sorted(
            (x for x in evidence.levels if x.conversations and x.valid), key=lambda x: x.concurrency
        ),
        series=series,
        tables=evidence.tables,
        tool=evidence.tool,
        clients=evidence.clients or (level.concurrency if level else _clients_of(series)),
        is_one_of_several=len({each.name for each in replicas if each.name}) > 1,
        hints=evidence.hints,
        slo=evidence.slo,
    )
    fleets = fleets_of(replicas)
    contexts = {each: replace(whole, fleet=fleets.get(each)) for each in replicas}
    found = [[window] for each in replicas if level and (window := _during(each, contexts[each], level))]
    busy = {window.replica.name for (window,) in found}
    if level:
        found = [[_sharing(window, level)] for (window,) in found]
    if not found:
        parts = {each: _undated_part(each, evidence) for each in replicas}
        found = [windows_of(part, contexts[each] if part is each else whole) for each, part in parts.items()]
    elif left_out := sum(
        bool(x.samples) and not x.log.is_scraped and (x.name in busy or not whole.is_one_of_several)
        for x in set(replicas) - {w.replica for (w,) in found}
    ):
        for (window,) in found:
            window.replica.log.notes.append(
                f"left out: {left_out:,} of the server's starts, not logged during the run"
            )
    if any(windows[0].samples for windows in found):  # an idle replica shows in its peers' findings
        found = [each for each in found if each[0].replica.log.is_observed or not each[0].replica.name]
    found = [_with_timings(windows) for windows in _joined(found)]
    if len(evidence.tables) > 1 and not levels and found:  # no log can be told to be of one of them
        bare = next((windows[0].replica for windows in found if not windows[0].samples), None)
        found = [windows for windows in found if windows[0].replica.log.is_observed]
        for table in evidence.tables:
            context = replace(whole, series=table, clients=evidence.clients or _clients_of(table))
            unknown = Replica(ServerLog(source=table.place or "", server=ServerKind.ANY))
            found.append(_with_timings([Window(bare or unknown, context)]))
    return found


def _in_flight(level: Level) -> Level:
    """The server sees only the clients that do not pause, as it does under arrivals."""
    return structs.replace(level, concurrency=max(1, round(level.concurrency - level.thinking)))


def _clients_of(series: Series | None) -> int | None:
    return (series.top.concurrency or None) if series else None


def _of_the_load(evidence: Evidence) -> list[ServerLog]:
    """What a sweep's settings, or a lone table's columns, say of the requests."""
    log = ServerLog(source="", server=ServerKind.ANY)
    if (shared := evidence.prefix_tokens) is not None:
        origin = Origin("--prefix-tokens", Precedence.LOGGED, "by")
        log.settings.state("shared_tokens", shared, origin)
        log.settings.state(
            "shares_prefixes", shared > 0 or any(x.conversations for x in evidence.levels), origin
        )
    for table in evidence.tables if len(evidence.tables) == 1 else []:
        for name in table.top.gauges.keys() & {"prompt_tokens", "output_tokens"}:
            origin = Origin(table.place or "", Precedence.ASKED, "in the table at")
            log.settings.state(name, round(table.top.gauges[name]) or None, origin)
    return [log]


def _during(replica: Replica, context: Context, level: Level) -> Window | None:
    """Logs are appended to, so one may hold the start before a fix beside the start that served the run."""
    start_s = level.judged_from_s
    samples = [
        s for s in replica.samples if s.active and start_s <= (s.time_s or -1) <= level.full_load_end_s
    ]
    if len(samples) < (_FEWEST_SCRAPES if replica.log.is_scraped or context.tool else 1):
        has_stages = replica.log.stages and replica.log.is_scraped and not replica.samples
        return Window(replica, context, events=replica.log.events) if has_stages else None
    events = [event for event in replica.log.events if samples[0].line <= event.line <= samples[-1].line]
    return Window(replica, context, samples, samples, events)


def _undated_part(replica: Replica, evidence: Evidence) -> Replica:
    """Too little of it falls in the level. What came before is of lighter levels, and would look healthy."""
    log = replica.log
    if evidence.tool or not evidence.levels or all((s.time_s or 0) < FIRST_DATED_S for s in log.samples):
        return replica
    start_s = highest(evidence.levels).start_s
    later = [] if log.is_scraped else [sample for sample in log.samples if (sample.time_s or 0) >= start_s]
    return Replica(
        structs.replace(log, samples=later, recent=[], events=[] if log.is_scraped else log.events, stages={})
    )


def _sharing(window: Window, level: Level) -> Window:
    context, beside, notes = window.context, window.beside, window.replica.log.notes
    if beside and 2 * beside.active[window.row] < beside.active.max():
        context = replace(context, series=None)  # the busiest replicas shape the curve
    if NEAR**3 * (engines := _engines_at_work(window, level)) > window.engines:
        context = replace(context, engines=round(engines), own_clients=max(1, int(window.mean_active)))
        note = (
            f"the clients got about {engines / window.engines:,.1f} times the work that is seen here, so "
            "other replicas share the load. Give each one's --metrics-url or --server-log"
        )
        notes += [note] * (not notes)
    return replace(window, context=context)


def _engines_at_work(window: Window, level: Level) -> float:
    """A front end that holds requests back also holds their tokens back. Replicas out of sight do not."""
    log = window.replica.log
    if not window.samples or log.partial or any(stage.knob for stage in log.stages.values()):
        return 1
    running = window.beside["running"].mean() if window.beside else window.most_scheduled
    rates = [rate for sample in window.samples[1:] if (rate := sample.output_tokens_per_s)]
    rates = rates or list(filter(None, [Rates(window).tokens_per_s]))
    if not rates or level.output_tokens_estimated:
        return 1 if level.effective_batch_estimated else level.effective_batch / max(1, running)
    running = running if window.beside else fmean(sample.scheduled for sample in window.samples)
    by_rate = level.output_tokens_per_s * window.output_ratio / fmean(rates)
    return min(by_rate, level.effective_batch / max(1, running))


def _joined(engines: list[list[Window]]) -> list[list[Window]]:
    """An engine's log and its metrics give one answer. The more detailed leads, and the other adds to it."""
    by_name = defaultdict(list)
    for windows in engines:
        by_name[windows[0].replica.log.server, windows[0].replica.name].append(windows)
    pairs = [
        same
        for same in by_name.values()
        if [x[0].replica.log.is_scraped for x in same] in ([True, False], [False, True])
    ]
    for same in pairs:
        lesser, leading = sorted(same, key=_detail)
        top, busiest = (max(each, key=lambda window: window.mean_active) for each in (leading, lesser))
        joined = [replace(x, other=busiest) if x is top else x for x in leading]
        engines = [joined if each is leading else each for each in engines if each is not lesser]
    return engines


def _detail(windows: list[Window]) -> tuple[bool, bool, int]:
    count = sum(len(window.samples) for window in windows)
    return bool(count), any(window.shows_queue or window.has_steps for window in windows), count


def _with_timings(windows: list[Window]) -> list[Window]:
    """Clients' timings stand in where the server shows no batch, a part of its queue, or a lighter load."""
    top = max(windows, key=lambda window: window.mean_active)
    cached: float = (top.settings.shared_tokens or 0) * (top.settings.prefix_cache is not False)
    if top.level and top.level.conversations:
        cached = hit_rate_under(top, top.level) * (top.level.mean_input_tokens or 0)
    if top.beside or top.context.engines > 1 or not (sample := implied_sample(top.context, cached)):
        return windows
    has_missed_it = not top.level and sample.scheduled > STEADY * top.most_active
    if top.samples and not has_missed_it and not (top.replica.log.partial and top.level):
        return windows
    timed = replace(
        top, samples=[sample], busy=[sample], is_from_clients=True, other=top if top.samples else top.other
    )
    return [timed if each is top else each for each in windows]
