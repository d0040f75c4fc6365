"""Deal a step's attention into items of work, each for one program of a kernel.

An item is a row of integers: its first query's row in the step, where its request's block ids begin, and
a start and an end in the request's tokens. An item of zeros is no work.
"""

import math

import numpy as np

from batchscope.engine.scheduling.batch import Batch, Ints

WIDTH = 8
EXTRA_SPANS = 64  # that splitting may add to one for each request
MOST_SPLIT_SPANS = 2 * EXTRA_SPANS
PROMPT_ROWS = 128  # tokens times the query heads of one KV head
_SPAN_UNIT_TOKENS = 128  # a multiple of every tile
_LEAST_SPLIT_TOKENS = 256


def decode_work(batch: Batch, num_decodes: int) -> Ints:
    """The spans of context that the batch's first requests read, the longest request first.

    A context well above its share is split, so that a small batch still fills the device and one long
    request does not hold up a large one. More columns give a request's first item, its spans and its length.
    """
    lengths = batch.lengths[:num_decodes]
    order = np.argsort(-lengths, kind="stable").astype(np.int32)  # so split requests come first
    lengths = lengths[order]
    most = max(_LEAST_SPLIT_TOKENS, math.ceil(int(lengths.sum()) / EXTRA_SPANS))
    sizes = _over(_over(lengths, _over(lengths, most)), _SPAN_UNIT_TOKENS) * _SPAN_UNIT_TOKENS
    counts = _over(lengths, sizes)
    owners, nth, firsts = _enumerate(counts)
    starts = nth * sizes[owners]
    ends = np.minimum(starts + sizes[owners], lengths[owners])
    rows = order[owners]
    return _items(rows, batch.block_indptr[rows], starts, ends, firsts, counts[owners], lengths[owners])


def prompt_work(batch: Batch, num_decodes: int, group: int) -> Ints:
    """The runs of query tokens of the other requests, the one that sees most first."""
    size = prompt_run_tokens(group)
    owners, nth, _ = _enumerate(_over(np.diff(batch.token_indptr[num_decodes:]), size))
    owners += num_decodes
    rows = batch.token_indptr[owners] + nth * size
    starts = batch.positions[rows]
    ends = np.minimum(starts + size, batch.lengths[owners])
    return _items(rows, batch.block_indptr[owners], starts, ends)[np.argsort(-ends, kind="stable")]


def prompt_run_tokens(group: int) -> int:
    return PROMPT_ROWS // group


def _over(amounts: Ints, sizes: Ints | int) -> Ints:
    return -(-amounts // sizes)


def _enumerate(counts: Ints) -> tuple[Ints, Ints, Ints]:
    """For each of `sum(counts)` items: its owner, its place among the owner's, and the owner's first item."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    firsts = (np.cumsum(counts, dtype=np.int32) - counts)[owners]
    return owners, np.arange(len(owners), dtype=np.int32) - firsts, firsts


def _items(*columns: Ints) -> Ints:
    items = np.zeros((len(columns[0]), WIDTH), dtype=np.int32)
    for index, column in enumerate(columns):
        items[:, index] = column
    return items
