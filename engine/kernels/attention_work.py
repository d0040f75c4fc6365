"""Deal a step's attention into items of work, each for one program of a kernel.

An item is a row of integers: its first query's row in the step, where its request's block ids begin, and
a start and an end in the request's tokens. An item of zeros is no work.
"""

import math
from typing import NamedTuple

import numpy as np

from batchscope.engine.kernels.ragged import enumerate_items, firsts_of, over
from batchscope.engine.kernels.shared_prefixes import find_runs, prompt_runs
from batchscope.engine.scheduling.batch import Batch, Ints

WIDTH = 9
NO_WORK = np.zeros((0, WIDTH), dtype=np.int32)
PROMPT_ROWS = 128  # tokens times the query heads of one KV head
MOST_SHARED_ITEMS = 64
_MOST_SHARED_SPANS = 16  # of one prefix: each decode folds them in one after another
_SPAN_UNIT_TOKENS = 128  # a multiple of every tile
_LEAST_SPLIT_TOKENS = 256
_WIDE_KEY_BYTES = 1024


class Heads(NamedTuple):
    group: int  # query heads of one KV head
    key_bytes: int  # of one token in one layer

    @property
    def extra_spans(self) -> int:
        """That splitting may add to one for each request. Narrow keys need more to keep the memory busy."""
        return 64 if self.key_bytes >= _WIDE_KEY_BYTES else 128


class Decodes(NamedTuple):
    """The step's first rows, which the decodes' kernel takes one by one."""

    tables: Ints  # where each one's block ids begin
    lengths: Ints

    @classmethod
    def of(cls, batch: Batch, *, with_prompts: bool = False) -> "Decodes":
        if with_prompts:
            return cls(np.repeat(batch.block_indptr[:-1], np.diff(batch.token_indptr)), batch.positions + 1)
        return cls(batch.block_indptr[: batch.num_decodes], batch.lengths[: batch.num_decodes])


class SharedWork(NamedTuple):
    """Spans of prefixes, each read once for a run of decodes by the prompts' kernel: cascade attention."""

    items: Ints  # a run begins at a place in `sharers`, not at a row. One more column gives its length
    sharers: Ints  # rows
    by_decode: Ints  # [decodes, 3]: the tokens so read, its place in the first span's results, and the spans

    @classmethod
    def none(cls, decodes: Decodes) -> "SharedWork":
        return cls(NO_WORK, NO_WORK[:, 0], np.zeros((len(decodes.lengths), 3), dtype=np.int32))


def shared_work(batch: Batch, decodes: Decodes, group: int) -> SharedWork:
    size, work = prompt_run_tokens(group), SharedWork.none(decodes)
    in_prompts = len(decodes.lengths) > batch.num_decodes
    if not (runs := find_runs(batch, MOST_SHARED_ITEMS, size, _SPAN_UNIT_TOKENS, in_prompts=in_prompts)):
        return work
    tokens, room = runs.tokens, max(len(runs.sizes), MOST_SHARED_ITEMS // (1 if in_prompts else 2))
    # The longest span sets the time, so the longest prefix is cut as often as there is room for.
    cuts = over(tokens * np.arange(1, _MOST_SHARED_SPANS + 1, dtype=np.int32)[:, None], int(tokens.max()))
    wanted = cuts[cuts.sum(axis=1) <= room][-1]
    sizes, counts = _spans(tokens, np.minimum(wanted, over(tokens, _LEAST_SPLIT_TOKENS)))
    run, place = enumerate_items(runs.sizes)
    work.by_decode[runs.rows] = np.stack([tokens[run], firsts_of(counts)[run] * size + place, counts[run]], 1)
    run, nth = enumerate_items(counts)
    leaders, starts = firsts_of(runs.sizes)[run], nth * sizes[run]
    ends = np.minimum(starts + sizes[run], tokens[run])
    items = _items(leaders, decodes.tables[runs.rows[leaders]], starts, ends, runs.sizes[run])
    return SharedWork(items, runs.rows, work.by_decode)


def decode_work(decodes: Decodes, shared: SharedWork, extra_spans: int) -> Ints:
    """The spans of context that the decodes read for themselves, the longest request first.

    A context well above its share is split, so that a small batch still fills the device and one long
    request does not hold up a large one. More columns give a request's first item, its spans and its length,
    and for its first span where its shared prefix's results are and how many.
    """
    own = decodes.lengths - shared.by_decode[:, 0]
    order = np.argsort(-own, kind="stable").astype(np.int32)  # so split requests come first
    own = own[order]
    most = max(_LEAST_SPLIT_TOKENS, math.ceil(int(own.sum()) / extra_spans))
    sizes, counts = _spans(own, over(own, most))
    owners, nth = enumerate_items(counts)
    rows, firsts = order[owners], firsts_of(counts)[owners]
    (skipped, places, spans), lengths = shared.by_decode[rows].T, decodes.lengths[rows]
    starts = skipped + nth * sizes[owners]
    ends = np.minimum(starts + sizes[owners], lengths)
    tables = decodes.tables[rows]
    return _items(rows, tables, starts, ends, firsts, counts[owners], lengths, places, spans * (nth == 0))


def last_tokens_work(batch: Batch, extra_spans: int) -> Ints:
    """As if each request decoded its last token of the step."""
    whole = Decodes(batch.block_indptr, batch.lengths)
    work = decode_work(whole, SharedWork.none(whole), extra_spans)
    work[:, 0] = batch.token_indptr[work[:, 0] + 1] - 1
    return work


def prompt_work(batch: Batch, group: int) -> Ints:
    """The runs of query tokens of the other requests, the one that sees most first."""
    owners, rows, sizes = prompt_runs(batch, prompt_run_tokens(group))
    starts = batch.positions[rows]
    ends = starts + sizes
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
