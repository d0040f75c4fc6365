"""All that a step's kernels read about its batch, sent to the device in one copy."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from batchscope.engine.kernels.attention_work import EXTRA_SPANS, WIDTH, decode_work, prompt_work
from batchscope.engine.scheduling.batch import Batch, Ints

_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not on 16 bytes


class Inputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    yield_rows: Tensor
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
        return [self.rows] * 4 + [self.decode_items * WIDTH, self.prompt_items * WIDTH]

    @property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in self.sizes)]

    def views(self, buffer: Tensor) -> Inputs:
        *starts, rest = self.offsets
        ids, positions, slots, yields, decodes, prompts = (
            buffer[at : at + size] for at, size in zip(starts, self.sizes, strict=True)
        )
        return Inputs(
            ids, positions, slots, yields, decodes.view(-1, WIDTH), prompts.view(-1, WIDTH), buffer[rest:]
        )


@dataclass(slots=True)
class HostInputs:
    batch: Batch
    decode_work: Ints
    prompt_work: Ints

    @classmethod
    def of(cls, batch: Batch, group: int) -> Self:
        nothing = np.zeros((0, WIDTH), dtype=np.int32)
        num_decodes = batch.num_decodes
        return cls(
            batch,
            decode_work(batch, num_decodes) if num_decodes else nothing,
            prompt_work(batch, num_decodes, group) if num_decodes < batch.num_requests else nothing,
        )

    @property
    def layout(self) -> Layout:
        """The least that holds them."""
        num_decodes = self.batch.num_decodes
        return Layout(
            len(self.batch.token_ids), num_decodes and num_decodes + EXTRA_SPANS, len(self.prompt_work)
        )

    def pack(self, layout: Layout) -> Tensor:
        """In fresh pinned memory: a reused buffer could be overwritten before its copy has run."""
        batch, offsets = self.batch, layout.offsets
        size = offsets[-1] + len(batch.block_ids)
        packed = torch.empty(size, dtype=torch.int32, pin_memory=torch.cuda.is_available())
        array = packed.numpy()
        array[:] = 0
        array[offsets[2] : offsets[3]] = -1  # padding has no slot
        per_row = batch.token_ids, batch.positions, batch.slots, batch.yield_rows
        for at, values in zip(
            offsets, (*per_row, self.decode_work, self.prompt_work, batch.block_ids), strict=True
        ):
            array[at : at + values.size] = values.ravel()
        return packed
