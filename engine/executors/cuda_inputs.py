"""All that a step's kernels read about its batch, sent to the device in one copy."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from batchscope.engine.executors.graph_sizes import are_thin_prompts
from batchscope.engine.kernels.attention_work import (
    NO_WORK,
    WIDTH,
    Decodes,
    Heads,
    SharedWork,
    decode_work,
    prompt_work,
    shared_work,
)
from batchscope.engine.scheduling.batch import Batch, Ints

_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not on 16 bytes


class Inputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    yield_rows: Tensor
    sharers: Tensor
    decode_work: Tensor
    prompt_work: Tensor
    block_ids: Tensor


class Layout(NamedTuple):
    """The room for each input. A graph has a fixed layout, and a step pads its inputs to fill it."""

    rows: int
    decode_items: int
    prompt_items: int

    @property
    def sizes(self) -> list[int]:
        """Of all inputs but the block ids, which take the rest."""
        return [self.rows] * 5 + [self.decode_items * WIDTH, self.prompt_items * WIDTH]

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in self.sizes)]

    def views(self, buffer: Tensor) -> Inputs:
        *starts, rest = self.offsets
        views = [buffer[at : at + size] for at, size in zip(starts, self.sizes, strict=True)]
        return Inputs._make([*views[:-2], *(work.view(-1, WIDTH) for work in views[-2:]), buffer[rest:]])


@dataclass(slots=True)
class HostInputs:
    batch: Batch
    decode_items: int  # the most that so many decodes, and tokens of thin prompts, can take
    decode_work: Ints
    prompt_work: Ints  # shared prefixes, then prompts
    sharers: Ints
    has_long_prompts: bool  # which are not in that work

    @classmethod
    def of(cls, batch: Batch, heads: Heads, *, shares: bool = False, has_long_prompts: bool = False) -> Self:
        are_thin = shares and are_thin_prompts(batch.prompt_pairs, batch.prompt_tokens)
        decodes = Decodes.of(batch, with_prompts=are_thin)
        shared = shared_work(batch, decodes, heads.group) if shares else SharedWork.none(decodes)
        has_prompts = batch.prompt_tokens and not (has_long_prompts or are_thin)
        prompts = prompt_work(batch, heads.group) if has_prompts else NO_WORK
        num_decodes = len(decodes.lengths)
        return cls(
            batch,
            num_decodes and num_decodes + heads.extra_spans,
            decode_work(decodes, shared, heads.extra_spans) if num_decodes else NO_WORK,
            np.concatenate([shared.items, prompts]),
            shared.sharers,
            has_long_prompts,
        )

    @property
    def layout(self) -> Layout:
        """The least that holds them."""
        return Layout(len(self.batch.token_ids), self.decode_items, len(self.prompt_work))

    def pack(self, layout: Layout) -> Tensor:
        """In fresh pinned memory: a reused buffer could be overwritten before its copy has run."""
        batch, offsets = self.batch, layout.offsets
        size = offsets[-1] + len(batch.block_ids)
        packed = torch.empty(size, dtype=torch.int32, pin_memory=torch.cuda.is_available())
        array = packed.numpy()
        array[:] = 0
        array[offsets[2] : offsets[3]] = -1  # padding has no slot
        per_row = batch.token_ids, batch.positions, batch.slots, batch.yield_rows, self.sharers
        for at, values in zip(
            offsets, (*per_row, self.decode_work, self.prompt_work, batch.block_ids), strict=True
        ):
            array[at : at + values.size] = values.ravel()
        return packed
