"""Find the decodes that begin with the same blocks, so that attention reads those once for many of them."""

from typing import NamedTuple

import numpy as np

from batchscope.engine.scheduling.batch import Batch, Ints

_LEAST_TOKENS = 256
_LEAST_SHARERS = 4  # fewer fill too little of a tile to repay its arithmetic
_LEAST_SPARED_TOKENS = 1 << 15  # in a step; the L2 cache serves fewer as fast


class SharedPrefix(NamedTuple):
    rows: Ints  # of the decodes
    tokens: int

    @property
    def spared_tokens(self) -> int:
        return (len(self.rows) - 1) * self.tokens


def find_shared_prefixes(batch: Batch, most_sharers: int, unit_tokens: int) -> list[SharedPrefix]:
    """Those that spare most come first. Each is whole units long, and leaves every sharer a token."""
    page, firsts = batch.tokens_per_block, batch.block_indptr
    rows = np.flatnonzero(batch.lengths[: batch.num_decodes] > _LEAST_TOKENS + page).astype(np.int32)
    if len(rows) < _LEAST_SHARERS:
        return []
    marks = batch.block_ids[firsts[rows] + _LEAST_TOKENS // page]
    blocks, counts = np.unique(marks, return_counts=True)
    found = []
    for block in blocks[counts >= _LEAST_SHARERS]:
        alike = rows[marks == block]
        for some in np.array_split(alike, -(-len(alike) // most_sharers)):
            depth = (batch.lengths[some].min() - 1) // page
            tables = batch.block_ids[firsts[some, None] + np.arange(depth)]
            common = int(np.append((tables == tables[0]).all(axis=0), False).argmin()) * page
            if len(some) >= _LEAST_SHARERS and common >= unit_tokens:
                found.append(SharedPrefix(some, common // unit_tokens * unit_tokens))
    found.sort(key=lambda each: -each.spared_tokens)
    return found if sum(each.spared_tokens for each in found) >= _LEAST_SPARED_TOKENS else []
