"""The cliff that each level of a recorded sweep predicts, beside the one that its levels cross."""

import itertools
from typing import NamedTuple

from batchscope.records.load import Level
from batchscope.records.run_folder import RunFolder
from batchscope.workflows.analyze import analyze
from benchmarks.real_servers.recording import Store

_LOST_AT_THE_CLIFF = 0.1


class Cliff(NamedTuple):
    """In live conversations."""

    measured: float | None
    predicted: dict[int, float | None]  # by the clients of the last level that was given

    def __str__(self) -> str:
        def shown(count: float | None) -> str:
            return f"{count:.1f}" if count else "none"

        predicted = ", ".join(f"{shown(count)} at {clients}" for clients, count in self.predicted.items())
        return f"measured {shown(self.measured)}; predicted {predicted}"


def cliff_of(store: Store, name: str) -> Cliff:
    with store.evidence(name) as kinds:
        folder, script = kinds["sweep"]
        levels, predicted = RunFolder(folder).read_levels(), {}
        lines = (folder / "levels.jsonl").read_bytes().splitlines(keepends=True)
        for count, level in enumerate(levels, 1):
            (folder / "levels.jsonl").write_bytes(b"".join(lines[:count]))
            cache = next(
                filter(None, (each.prefix_cache for each in analyze([folder, script]).findings)), None
            )
            predicted[level.concurrency] = cache.cliff_conversations if cache else None
    return Cliff(crossing(levels), predicted)


def crossing(levels: list[Level]) -> float | None:
    """Between the last two levels that lie on either side of it, by the server's own counts."""
    points = [(level.concurrency, _lost(level) - _LOST_AT_THE_CLIFF) for level in levels]
    for (fewer, below), (more, above) in reversed(list(itertools.pairwise(points))):
        if below < 0 <= above:
            return fewer + (more - fewer) * below / (below - above)
    return None


def _lost(level: Level) -> float:
    """Of the conversations' own histories, other than their last replies."""
    talks, ceiling = level.conversations, level.prefix_hit_ceiling or 0
    assert talks
    assert level.mean_input_tokens
    missed = ceiling - (level.prefix_hit_rate or 0) - (talks.missed_replies or 0)
    return missed / (ceiling - talks.shared_tokens / level.mean_input_tokens)
