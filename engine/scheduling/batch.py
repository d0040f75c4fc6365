"""A step's plan as flat arrays."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from batchscope.engine.scheduling.plan import StepPlan

Ints = NDArray[np.int32]


@dataclass(slots=True)
class Batch:
    """Request i owns `token_ids[token_indptr[i]:token_indptr[i + 1]]`, and likewise its `block_ids`."""

    token_ids: Ints
    positions: Ints
    slots: Ints  # where each token's keys and values go: its block x tokens_per_block + its place there
    token_indptr: Ints
    block_ids: Ints
    block_indptr: Ints
    lengths: Ints  # of each request's context, this step's tokens included
    yield_rows: Ints  # the tokens whose logits are wanted
    num_decodes: int  # the first requests, which have one token each
    tokens_per_block: int

    @classmethod
    def pack(cls, plan: StepPlan, tokens_per_block: int) -> Self:
        chunks, num_decodes = plan.chunks, len(plan.generation)
        token_ids = [chunk.sequence.tokens[chunk.start] for chunk in plan.generation]
        tables = [chunk.sequence.blocks for chunk in plan.generation]
        for chunk in plan.context:
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
            # A part-prefilled prompt already owns blocks beyond this chunk, which attention must not see.
            tables.append(chunk.sequence.blocks[: -(-chunk.end // tokens_per_block)])
        lengths = _ints([chunk.end for chunk in chunks])
        sizes = _ints([1] * num_decodes + [chunk.end - chunk.start for chunk in plan.context])
        yields = np.array([True] * num_decodes + [chunk.yields_token for chunk in plan.context], dtype=bool)
        token_indptr, block_indptr = _offsets(sizes), _offsets(-(-lengths // tokens_per_block))
        block_ids = np.fromiter(itertools.chain.from_iterable(tables), np.int32, block_indptr[-1])
        positions = np.arange(len(token_ids), dtype=np.int32) + np.repeat(lengths - token_indptr[1:], sizes)
        nth_block, place = np.divmod(positions, tokens_per_block)
        return cls(
            token_ids=_ints(token_ids),
            positions=positions,
            slots=block_ids[np.repeat(block_indptr[:-1], sizes) + nth_block] * tokens_per_block + place,
            token_indptr=token_indptr,
            block_ids=block_ids,
            block_indptr=block_indptr,
            lengths=lengths,
            yield_rows=token_indptr[1:][yields] - 1,
            num_decodes=num_decodes,
            tokens_per_block=tokens_per_block,
        )

    @property
    def num_requests(self) -> int:
        return len(self.lengths)

    @property
    def prompt_tokens(self) -> int:
        return len(self.positions) - self.num_decodes

    @property
    def prompt_pairs(self) -> int:
        """The prompt tokens' positions, summed."""
        return int(self.positions[self.num_decodes :].sum(dtype=np.int64))

    def prompt_context_slots(self) -> Ints:
        """Of all that the prompts see, one prompt after another."""
        size, first = self.tokens_per_block, self.num_decodes
        tables = np.split(self.block_ids[:, None], self.block_indptr[first:-1])[1:]
        slots = ((table * size + np.arange(size, dtype=np.int32)).ravel() for table in tables)
        return np.concatenate([each[:n] for each, n in zip(slots, self.lengths[first:], strict=True)])


def _offsets(sizes: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(sizes)], dtype=np.int32)


def _ints(values: list[int]) -> Ints:
    return np.array(values, dtype=np.int32)
