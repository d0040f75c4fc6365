"""The lengths of a conversation's turns and pauses, without putting them into words."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from batchscope.loadgen.workloads.lengths import Pauses
from batchscope.loadgen.workloads.rows import CHARACTERS_PER_TOKEN, Dataset, Row
from batchscope.records.settings import LoadSettings

_DRAWS, _USUAL_SHARE = 1000, 0.9


class Size(NamedTuple):
    """In tokens. Text is counted by its characters."""

    prompt: float
    output: float
    reusable: float  # of its own conversation's earlier turns


def sizes_of(turns: Sequence[Row], usual_output: float, *, is_fixed: bool = False) -> Iterator[Size]:
    """`is_fixed` says that every reply has the usual length, whatever was recorded."""
    said, before = 0.0, Row()
    for row in turns:
        characters = sum(len(message.text) for message in row.messages) + len(str(row.options or ""))
        own = len(row.prompt or "") / (CHARACTERS_PER_TOKEN if isinstance(row.prompt, str) else 1)
        added = own + characters / CHARACTERS_PER_TOKEN + (row.new_tokens or 0)
        prompt = max(1.0, said + added if added else row.input_tokens or 0)
        if row.blocks:
            pairs = zip(before.blocks, row.blocks, strict=False)
            said = row.block_tokens * sum(1 for _ in itertools.takewhile(lambda x: x[0] == x[1], pairs))
        elif row.kept_tokens is not None:
            said = min(said, row.kept_tokens)
        output = row.output_tokens or (
            max(1, len(row.reply) / CHARACTERS_PER_TOKEN) if row.reply else usual_output
        )
        output = usual_output if is_fixed else output
        yield Size(prompt, output, min(said, prompt - 1))
        said, before = prompt + output, row


def mean_pause_s(load: LoadSettings, dataset: Dataset | None) -> float:
    """After each request."""
    if load.think_time is not None:
        return Pauses.parse(load.think_time, "--think-time").mean
    if not (dataset and dataset.rows):
        return 0.0
    return sum(turn.pause_s for row in dataset.rows for turn in row.later) / dataset.num_requests


def usual_pause_s(load: LoadSettings, dataset: Dataset | None) -> float:
    """For pacing a level's start. The longest tenth is left out: some users leave for hours."""
    if load.think_time is not None:
        pauses, rng = Pauses.parse(load.think_time, "--think-time"), random.Random(0)
        pauses_s = [pauses.draw_s(rng) for _ in range(_DRAWS)]
    else:
        pauses_s = [turn.pause_s for row in (dataset.rows[:_DRAWS] if dataset else ()) for turn in row.later]
    usual_s = sorted(pauses_s)[: math.ceil(_USUAL_SHARE * len(pauses_s))]
    return fmean(usual_s or [0]) or mean_pause_s(load, dataset)
