"""A step's plan as flat arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from batchscope.engine.plan import Chunk

Ints = NDArray[np.int32]


@dataclass(slots=True)
class Batch:
    """Request i owns `token_ids[token_indptr[i]:token_indptr[i + 1]]`, and likewise its `block_ids`."""

    token_ids: Ints
    positions: Ints
    token_requests: Ints  # which request each token belongs to
    token_indptr: Ints
    block_ids: Ints
    block_indptr: Ints
    last_block_fill: Ints  # 1 to tokens_per_block, this step's tokens included
    yield_rows: Ints  # the tokens whose logits are wanted

    @classmethod
    def pack(cls, chunks: list[Chunk], tokens_per_block: int) -> Self:
        token_ids: list[int] = []
        block_ids: list[int] = []
        token_indptr, block_indptr, yield_rows = [0], [0], []
        for chunk in chunks:
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
            # A part-prefilled prompt already owns blocks beyond this chunk, which attention must not see.
            block_ids += chunk.sequence.blocks[: -(-chunk.end // tokens_per_block)]
            token_indptr.append(len(token_ids))
            block_indptr.append(len(block_ids))
            if chunk.yields_token:
                yield_rows.append(len(token_ids) - 1)
        ends, indptr = _ints([chunk.end for chunk in chunks]), _ints(token_indptr)
        token_requests = np.repeat(np.arange(len(chunks), dtype=np.int32), np.diff(indptr))
        return cls(
            token_ids=_ints(token_ids),
            positions=np.arange(len(token_ids), dtype=np.int32) + (ends - indptr[1:])[token_requests],
            token_requests=token_requests,
            token_indptr=indptr,
            block_ids=_ints(block_ids),
            block_indptr=_ints(block_indptr),
            last_block_fill=((ends - 1) % tokens_per_block + 1).astype(np.int32),
            yield_rows=_ints(yield_rows),
        )

    @property
    def num_requests(self) -> int:
        return len(self.last_block_fill)


def _ints(values: list[int]) -> Ints:
    return np.array(values, dtype=np.int32)
