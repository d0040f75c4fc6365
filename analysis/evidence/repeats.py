"""A run watches its server. Files beside it may show the same engines again, under other names."""

from batchscope.analysis.evidence.gather import Evidence, gather
from batchscope.analysis.evidence.names import address_of, pair_up
from batchscope.records.load import Level
from batchscope.records.server_log import ServerLog


def without_repeats(
    given: list[ServerLog], watched: list[ServerLog], levels: list[Level]
) -> tuple[list[ServerLog], list[str]]:
    """Those given that add to what the run watched, and a note for each file that repeats it."""
    kinds = {_kind(x) for x in given if x.is_observed} & {_kind(x) for x in watched if x.is_observed}
    if not kinds:
        return given, []
    windows = [window for each in gather(Evidence(watched, levels)) for window in each]
    has_seen_all = all(window.context.engines == 1 for window in windows)
    repeats: list[ServerLog] = []
    for kind in kinds:
        sides = ([x for x in some if x.is_observed and _kind(x) == kind] for some in (watched, given))
        for own, other in pair_up(*sides):
            repeats += other * _are_one(own[-1], other[-1], if_unnamed=has_seen_all)
    notes = [
        f"left out of {source}: what the run had itself recorded of that server"
        for source in sorted({log.source for log in repeats})
    ]
    left_out = set(map(id, repeats))
    return [log for log in given if id(log) not in left_out], notes


def _kind(log: ServerLog) -> object:
    """A log adds to the metrics of its engine, and steps to the times of its stages."""
    return log.server, log.is_scraped, bool(log.samples)


def _are_one(own: ServerLog, other: ServerLog, *, if_unnamed: bool) -> bool:
    """Two hosts' names may be of one machine, but its two ports are two servers."""
    (host, _, port), (other_host, _, other_port) = (address_of(x).rpartition(":") for x in (own, other))
    if host and host == other_host:
        return port == other_port
    ports = {own.settings.port, other.settings.port} - {None}
    return len(ports) < 2 and (if_unnamed or _share_a_file(own, other))


def _share_a_file(own: ServerLog, other: ServerLog) -> bool:
    """A run keeps only the end of a path."""
    return f"/{other.source}".endswith(f"/{own.source}")
