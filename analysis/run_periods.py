"""Judge what the servers logged during a sweep's level."""

from dataclasses import replace

from msgspec import structs

from batchscope.analysis.clocks import FIRST_DATED_S
from batchscope.analysis.judge import judge
from batchscope.analysis.period import Period
from batchscope.analysis.rules.base import counted
from batchscope.analysis.server import Server
from batchscope.analysis.timeline import NO_FAULT, Episode, episodes
from batchscope.records.finding import Cause
from batchscope.records.load import Level
from batchscope.records.server_log import ServerKind

_FEWEST_SCRAPES = 3  # one or two may catch only a burst of arrivals


def judge_level(servers: list[Server], level: Level) -> list[list[Episode]]:
    """Logs are appended to, so one may hold the start before a fix beside the start that served the run."""
    periods = [period for server in servers if (period := _during(server, level))]
    if not periods:
        return [episodes(_unmatched(server, level)) for server in servers]
    matched = [period.server for period in periods]
    if left_out := sum(
        bool(s.samples) and not s.log.is_scraped and not any(s is m for m in matched) for s in servers
    ):
        note = f"left out: {counted(left_out, 'server start')} not logged during the run"
        for server in matched:
            server.log.notes.append(note)
    judged = [Episode(period, judge(period)) for period in periods]
    return [[episode] for episode in judged if not any(_outdoes(other, episode) for other in judged)]


def _during(server: Server, level: Level) -> Period | None:
    start_s = (level.overloaded and level.full_load_start_s) or level.start_s  # its ramp is long, and light
    samples = [s for s in server.samples if s.active and start_s <= (s.time_s or -1) <= level.full_load_end_s]
    if len(samples) < (_FEWEST_SCRAPES if server.log.is_scraped else 1):
        return None
    events = [event for event in server.log.events if samples[0].line <= event.line <= samples[-1].line]
    return Period(server, samples, events, samples, level)


def _unmatched(server: Server, level: Level) -> Server:
    """Too little of it falls in the level. What came before is of lighter levels, and would look healthy."""
    log = server.log
    if all((sample.time_s or 0) < FIRST_DATED_S for sample in log.samples):
        return server
    later = [] if log.is_scraped else [s for s in log.samples if (s.time_s or 0) >= level.start_s]
    events = [] if log.is_scraped else log.events
    return replace(server, log=structs.replace(log, samples=later, recent=[], events=events, stages={}))


def _outdoes(one: Episode, other: Episode) -> bool:
    """Of a server's log and its metrics, the more detailed speaks. The other adds what it alone sees."""
    log, other_log = one.period.server.log, other.period.server.log
    cause, other_cause = one.verdicts[0].cause, other.verdicts[0].cause
    if log.server is not other_log.server or log.is_scraped == other_log.is_scraped:
        return False
    if (cause is Cause.ENGINE_STALLED) != (other_cause is Cause.ENGINE_STALLED):  # a log of steps just stops
        return cause is Cause.ENGINE_STALLED
    has_own_signal = log.server is not ServerKind.BATCHSCOPE and (other.period.events or other_log.stages)
    if has_own_signal and other_cause not in (*NO_FAULT, Cause.COMPUTE_SATURATED):
        return False
    return _detail(one.period) > _detail(other.period)


def _detail(period: Period) -> tuple[bool, bool, bool]:
    log = period.server.log
    return period.counts_waiting and not log.partial, period.has_steps, log.is_scraped
