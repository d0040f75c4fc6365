"""What the prefix cache served at each level, and the figures by turn."""

from collections.abc import Sequence

from batchscope.analysis.report.blocks import Block, Heading, Table
from batchscope.analysis.report.terminal import percentiles
from batchscope.analysis.stats.curve import highest, load_of
from batchscope.records.load import Level, TurnFigures

_UNCOUNTED = (
    "The server's replies do not count cached tokens. vLLM needs --enable-prompt-tokens-details, and SGLang "
    "--enable-cache-report."
)
_AT_FULL_LOAD = (
    "As in the level's own row, hits and times leave out the requests of its ramp-up and its drain."
)


def conversation_blocks(levels: Sequence[Level]) -> list[Block]:
    """Only the columns that some level has."""
    reuses = any(level.prefix_hit_ceiling or level.prefix_hit_rate for level in levels)
    columns: dict[str, list[object]] = {
        "conversations": [x.conversations and f"{x.conversations.live:,.1f}" for x in levels],
        "pausing": [x.thinking and f"{x.thinking:,.1f}" for x in levels],
        "cache hits": [reuses and _share(x.prefix_hit_rate) for x in levels],
        "ceiling": [reuses and _share(x.prefix_hit_ceiling) for x in levels],
        "first answer ms p50/p99": [
            x.first_answer_ms and percentiles(x.first_answer_ms, ".0f") for x in levels
        ],
    }
    shown = {name: [str(cell or "-") for cell in cells] for name, cells in columns.items() if any(cells)}
    if not shown:
        return []
    rows = [list(row) for row in zip((str(load_of(x)) for x in levels), *shown.values(), strict=True)]
    notes = [_UNCOUNTED] * (reuses and all(level.prefix_hit_rate is None for level in levels))
    blocks: list[Block] = [
        Heading("What was reused" if reuses else "Pauses and answers"),
        Table(["load", *shown], rows, notes),
    ]
    top = highest(list(levels))
    if top.conversations:
        header = ["turn", "requests", "tokens in", "cache hits", "ceiling", "TTFT ms p50/p99"]
        blocks += [
            Heading(f"By turn, at {load_of(top)}"),
            Table(header, list(map(_row, top.conversations.turns)), [_AT_FULL_LOAD] * top.steady),
        ]
    return blocks


def _row(turns: TurnFigures) -> list[str]:
    return [
        "-".join(map(str, sorted({turns.first_turn, turns.last_turn}))),
        f"{turns.completed:,}",
        f"{turns.mean_input_tokens:,.0f}",
        _share(turns.prefix_hit_rate),
        _share(turns.prefix_hit_ceiling),
        percentiles(turns.ttft_ms, ".0f"),
    ]


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
