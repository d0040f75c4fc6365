"""The table of replicas, and what happened when."""

from collections.abc import Sequence

from batchscope.analysis.diagnosis.overview import Overview
from batchscope.analysis.report.blocks import Block, Fields, Heading, Table
from batchscope.analysis.stats.amounts import amount
from batchscope.records.finding import Cause, Finding
from batchscope.records.fleet import Episode, ReplicaRow, Wait

_MOST_NAMED = 4
_MOST_ROWS, _MOST_EPISODES = 16, 10  # of a brief form


def fleet_blocks(overview: Overview, *, is_brief: bool = False) -> list[Block]:
    rows, episodes = overview.replicas, overview.timeline
    blocks: list[Block] = []
    # A log with one cause throughout has no more to tell, but metrics cover whatever time was asked for.
    if episodes[1:] or (episodes and any(log.is_scraped for log in overview.logs)):
        blocks += [
            Heading("What happened, in UTC or a log's own time"),
            _story(episodes, len(rows), is_brief),
        ]
    return blocks + ([Heading("Replicas"), _table(rows, is_brief)] if rows[1:] else [])


def describe_replicas(finding: Finding) -> str:
    is_general = finding.replica is None and len(finding.replicas) > _MOST_NAMED
    return f"{len(finding.replicas):,} replicas" if is_general else _list_names(finding.replicas)


def _list_names(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)


def _story(episodes: list[Episode], replicas: int, is_brief: bool) -> Fields:
    by_weight = sorted(episodes, key=lambda x: (x.cause is Cause.UNDETERMINED, x.start_s - x.end_s))
    faults = [each for each in by_weight if each.cause not in (Cause.HEALTHY, Cause.UNDETERMINED)]
    kept = [*faults[: _MOST_EPISODES // 2], *by_weight] if is_brief else episodes
    kept = list({id(each): each for each in kept}.values())[: _MOST_EPISODES if is_brief else None]
    told = [(each.start, _tell(each, replicas)) for each in sorted(kept, key=lambda each: each.start_s)]
    left_out = len(episodes) - len(kept)
    return Fields(told + [("", [f"-v adds the shorter spans: {left_out:,}"])] * bool(left_out))


def _tell(episode: Episode, replicas: int) -> list[str]:
    where = (
        f"all {replicas:,} replicas" if len(episode.replicas) == replicas else _list_names(episode.replicas)
    )
    load = f"{episode.running or 0:,.0f} running"
    load += "" if episode.waiting is None else f" and {episode.waiting:,.0f} waiting"
    waits = [
        f"{told} {what}"
        for wait, what in (
            (episode.ttft_ms, "for the first token"),
            (episode.itl_ms, "between tokens"),
            (episode.latency_ms, "in all"),
        )
        if (told := _describe_wait(wait))
    ]
    lasted = _duration(episode.end_s - episode.start_s)
    first = f"{episode.cause}{f' on {where}' * (replicas > 1)} for {lasted}, with {load}"
    return [first, *[f"users waited {', '.join(waits)}"] * bool(waits)]


def _describe_wait(wait: Wait) -> str | None:
    if wait.p50 is not None and wait.p99 is not None:
        return f"{_time(wait.p50)} (p99 {_time(wait.p99)})"
    return None if wait.mean is None else f"a mean of {_time(wait.mean)}"


def _time(ms: float) -> str:
    return f"{ms / 1e3:,.1f} s" if ms >= 1e3 else f"{ms:,.0f} ms"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _table(rows: list[ReplicaRow], is_brief: bool) -> Table:
    """Columns that no replica fills are left out."""
    notes = []
    if is_brief and len(rows) > _MOST_ROWS:
        by_load = sorted(
            rows, key=lambda x: (not set(x.causes) - {Cause.HEALTHY}, -(x.running or 0) - (x.waiting or 0))
        )
        notes = [f"These are the most and the least loaded of {len(rows):,}. -v shows them all."]
        rows = by_load[: _MOST_ROWS - _MOST_NAMED] + by_load[-_MOST_NAMED:]
    cells = [_cells(row) for row in rows]
    header = [name for name in cells[0] if any(each[name] for each in cells)]
    texts = tuple(
        at for at, name in enumerate(header) if name in ("replica", "phase", "differs in", "finding")
    )
    return Table(header, [[each[name] or "-" for name in header] for each in cells], notes, texts)


def _cells(row: ReplicaRow) -> dict[str, str]:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    causes = [cause.value for cause in row.causes if cause is not Cause.HEALTHY] or row.causes
    return {
        "replica": row.name,
        "phase": row.phase or "",
        "running": shown(row.running, ",.1f"),
        "waiting": shown(row.waiting, ",.1f"),
        "tokens/s": "" if row.output_tokens_per_s is None else amount(row.output_tokens_per_s),
        "step ms": shown(row.step_ms, ",.1f"),
        "KV": shown(row.kv_usage, ".0%"),
        "hits": shown(row.prefix_hit_rate, ".0%"),
        "routed": shown(row.routed_requests, ","),
        "differs in": ", ".join(f"{name} {value}" for name, value in row.settings.items()),
        "finding": ", ".join([*causes, *["down, says the router"] * (row.is_healthy is False)]),
    }
