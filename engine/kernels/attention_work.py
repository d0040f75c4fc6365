"""Deal a step's attention into items of work, each for one program of a kernel.

An item is a row of integers: its first query's row in the step, where its request's block ids begin, and
a start and an end in the request's tokens. An item of zeros is no work.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from batchscope.engine.kernels.ragged import enumerate_items, firsts_of, over
from batchscope.engine.kernels.shared_prefixes import find_runs
from batchscope.engine.scheduling.batch import Batch, Ints

WIDTH = 9
NO_WORK = np.zeros((0, WIDTH), dtype=np.int32)
EXTRA_SPANS = 64  # that splitting may add to one for each request
MOST_SPLIT_SPANS = 2 * EXTRA_SPANS
PROMPT_ROWS = 128  # tokens times the query heads of one KV head
MOST_SHARED_ITEMS = 64
_MOST_SHARED_SPANS = 16  # of one prefix: each decode folds them in one after another
_SPAN_UNIT_TOKENS = 128  # a multiple of every tile
_LEAST_SPLIT_TOKENS = 256


class SharedWork(NamedTuple):
    """Spans of prefixes, each read once for a run of decodes by the prompts' kernel: cascade attention."""

    items: Ints  # a run begins at a place in `sharers`, not at a row. One more column gives its length
    sharers: Ints  # rows
    by_decode: Ints  # [decodes, 3]: the tokens so read, its place in the first span's results, and the spans

    @classmethod
    def none(cls, batch: Batch) -> "SharedWork":
        return cls(NO_WORK, NO_WORK[:, 0], np.zeros((batch.num_decodes, 3), dtype=np.int32))


def shared_work(batch: Batch, group: int) -> SharedWork:
    size, work = prompt_run_tokens(group), SharedWork.none(batch)
    if not (runs := find_runs(batch, MOST_SHARED_ITEMS, size, _SPAN_UNIT_TOKENS)):
        return work
    tokens, spare = runs.tokens, min(MOST_SHARED_ITEMS // 2, MOST_SHARED_ITEMS - len(runs.sizes))
    wanted = (tokens.astype(np.int64) * spare // tokens.sum()).clip(1, _MOST_SHARED_SPANS).astype(np.int32)
    sizes, counts = _spans(tokens, np.minimum(wanted, over(tokens, _LEAST_SPLIT_TOKENS)))
    run, place = enumerate_items(runs.sizes)
    work.by_decode[runs.rows] = np.stack([tokens[run], firsts_of(counts)[run] * size + place, counts[run]], 1)
    run, nth = enumerate_items(counts)
    leaders, starts = firsts_of(runs.sizes)[run], nth * sizes[run]
    ends = np.minimum(starts + sizes[run], tokens[run])
    items = _items(leaders, batch.block_indptr[runs.rows[leaders]], starts, ends, runs.sizes[run])
    return SharedWork(items, runs.rows, work.by_decode)


def decode_work(batch: Batch, shared: SharedWork) -> Ints:
    """The spans of context that the decodes read for themselves, the longest request first.

    A context well above its share is split, so that a small batch still fills the device and one long
    request does not hold up a large one. More columns give a request's first item, its spans and its length,
    and for its first span where its shared prefix's results are and how many.
    """
    own = batch.lengths[: batch.num_decodes] - shared.by_decode[:, 0]
    order = np.argsort(-own, kind="stable").astype(np.int32)  # so split requests come first
    own = own[order]
    most = max(_LEAST_SPLIT_TOKENS, math.ceil(int(own.sum()) / EXTRA_SPANS))
    sizes, counts = _spans(own, over(own, most))
    owners, nth = enumerate_items(counts)
    rows, firsts = order[owners], firsts_of(counts)[owners]
    (skipped, places, spans), lengths = shared.by_decode[rows].T, batch.lengths[rows]
    starts = skipped + nth * sizes[owners]
    ends = np.minimum(starts + sizes[owners], lengths)
    tables = batch.block_indptr[rows]
    return _items(rows, tables, starts, ends, firsts, counts[owners], lengths, places, spans * (nth == 0))


def last_tokens_work(batch: Batch) -> Ints:
    """As if each request decoded its last token of the step."""
    whole = replace(batch, num_decodes=batch.num_requests)
    work = decode_work(whole, SharedWork.none(whole))
    work[:, 0] = batch.token_indptr[work[:, 0] + 1] - 1
    return work


def prompt_work(batch: Batch, group: int) -> Ints:
    """The runs of query tokens of the other requests, the one that sees most first."""
    size, num_decodes = prompt_run_tokens(group), batch.num_decodes
    owners, nth = enumerate_items(over(np.diff(batch.token_indptr[num_decodes:]), size))
    owners += num_decodes
    rows = batch.token_indptr[owners] + nth * size
    starts = batch.positions[rows]
    ends = np.minimum(starts + size, batch.lengths[owners])
    return _items(rows, batch.block_indptr[owners], starts, ends)[np.argsort(-ends, kind="stable")]


def prompt_run_tokens(group: int) -> int:
    return PROMPT_ROWS // group


def _spans(lengths: Ints, most_spans: Ints) -> tuple[Ints, Ints]:
    """The size and the number of each length's spans."""
    sizes = over(over(lengths, most_spans), _SPAN_UNIT_TOKENS) * _SPAN_UNIT_TOKENS
    return sizes, over(lengths, sizes)


def _items(*columns: Ints) -> Ints:
    items = np.zeros((len(columns[0]), WIDTH), dtype=np.int32)
    for index, column in enumerate(columns):
        items[:, index] = column
    return items
