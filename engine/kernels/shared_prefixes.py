"""Find the tokens that see the same blocks first, so that attention reads those once for many of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchscope.engine.kernels.ragged import enumerate_items, firsts_of, over
from batchscope.engine.scheduling.batch import Batch, Ints

_LEAST_TOKENS = 256
_LEAST_SHARERS = 4  # fewer fill too little of a tile to repay its arithmetic
_LEAST_SPARED_TOKENS = 1 << 15  # in a step; the L2 cache serves fewer as fast


class Runs(NamedTuple):
    """Of tokens that share a prefix."""

    rows: Ints  # run after run
    sizes: Ints
    tokens: Ints  # of each one's prefix

    def only(self, is_kept: NDArray[np.bool_]) -> "Runs":
        return Runs(self.rows[np.repeat(is_kept, self.sizes)], self.sizes[is_kept], self.tokens[is_kept])


_NO_RUNS = Runs(*np.zeros((3, 0), dtype=np.int32))


def find_runs(
    batch: Batch, most_runs: int, most_sharers: int, unit_tokens: int, *, in_prompts: bool
) -> Runs | None:
    """Those that spare most. Each prefix is whole units long, and leaves every sharer a token."""
    runs = _of_decodes(batch, most_sharers)
    if in_prompts:
        runs = Runs(*map(np.concatenate, zip(runs, _of_prompts(batch, most_sharers), strict=True)))
    if not len(runs.sizes):
        return None
    runs = runs._replace(tokens=runs.tokens // unit_tokens * unit_tokens)
    spared = (runs.sizes - 1) * runs.tokens.astype(np.int64)
    spared[np.argsort(-spared, kind="stable")[most_runs:]] = 0
    return runs.only(spared > 0) if spared.sum() >= max(1, _LEAST_SPARED_TOKENS) else None


def prompt_runs(batch: Batch, most_tokens: int) -> tuple[Ints, Ints, Ints]:
    """The prompts' tokens, cut into runs: each one's request, first row and size."""
    owners, nth = enumerate_items(over(np.diff(batch.token_indptr[batch.num_decodes :]), most_tokens))
    owners += batch.num_decodes
    rows = batch.token_indptr[owners] + nth * most_tokens
    return owners, rows, np.minimum(most_tokens, batch.token_indptr[owners + 1] - rows)


def _of_prompts(batch: Batch, most_sharers: int) -> Runs:
    _, firsts, sizes = prompt_runs(batch, most_sharers)
    rows = np.arange(batch.num_decodes, len(batch.positions), dtype=np.int32)
    return Runs(rows, sizes, batch.positions[firsts])


def _of_decodes(batch: Batch, most_sharers: int) -> Runs:
    page, tables = batch.tokens_per_block, batch.block_indptr
    rows = np.flatnonzero(batch.lengths[: batch.num_decodes] > _LEAST_TOKENS + page).astype(np.int32)
    if len(rows) < _LEAST_SHARERS:
        return _NO_RUNS
    marks = batch.block_ids[tables[rows] + _LEAST_TOKENS // page]
    alike = np.unique(marks, return_counts=True)[1].astype(np.int32)
    if alike.max() < _LEAST_SHARERS:
        return _NO_RUNS
    parts = over(alike, most_sharers)
    owners, nth = enumerate_items(parts)
    sizes = (alike[owners] + nth) // parts[owners]  # as even as they can be
    rows = rows[marks.argsort(kind="stable")]
    shortest = np.minimum.reduceat(batch.lengths[rows], firsts_of(sizes))
    runs = Runs(rows, sizes, (shortest - 1) // page * page).only(sizes >= _LEAST_SHARERS)
    if not len(runs.sizes):
        return _NO_RUNS
    return runs._replace(tokens=_common_blocks(batch, runs) * page)


def _common_blocks(batch: Batch, runs: Runs) -> Ints:
    """How many of its tokens' blocks all of a run have in common with its first decode."""
    depths = runs.tokens // batch.tokens_per_block
    own, each_depth = batch.block_indptr[runs.rows], np.repeat(depths, runs.sizes)
    leaders = np.repeat(own[firsts_of(runs.sizes)], runs.sizes)
    owners, nth = enumerate_items(each_depth)
    is_same = batch.block_ids[own[owners] + nth] == batch.block_ids[leaders[owners] + nth]
    return np.minimum.reduceat(np.where(is_same, each_depth[owners], nth), firsts_of(depths * runs.sizes))
