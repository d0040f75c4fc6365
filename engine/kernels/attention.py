"""Paged attention that reads its work from the device, so that a CUDA graph can replay it for any batch.

On an H100, FlashInfer's decode kernel is slower at short contexts, above all in fp8, and level at 2,100
tokens. Fetching KV before the previous kernel has ended gains nothing.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchscope.engine.kernels import attention_work
from batchscope.engine.kernels.chain import chained, let_next_start, wait_for_previous
from batchscope.engine.kernels.rope import LayerCache
from batchscope.engine.models.fp8 import FP8
from batchscope.engine.models.kernels import Reach

_WORK_WIDTH = tl.constexpr(attention_work.WIDTH)
# Finite, so that a tile or a span that lies wholly before a window fades to nothing, and not to NaN.
_UNSEEN = tl.constexpr(-1e30)
_PROMPT_ROWS = tl.constexpr(attention_work.PROMPT_ROWS)
_MERGED_AT_ONCE = tl.constexpr(8)


class Tiling(NamedTuple):
    tokens: int  # of the context, read at once
    warps: int
    stages: int


_PROMPT_TILING = Tiling(32, 8, 5)


@triton.jit
def _attend(
    q: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    first_seen: tl.tensor,
    score_scale: float,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the context from `start` to `end` into a running softmax, in base 2."""
    nth, dims = tl.arange(0, TILE)[:, None], tl.arange(0, HEAD)[None, :]
    for first in range(start, end, TILE):
        tokens = first + tl.arange(0, TILE)
        if PAGE % TILE == 0:  # few loads of page ids, and offsets that the compiler can work out once
            page = tl.load(table + first // PAGE).to(tl.int64)
            places = (page * (KV_HEADS * PAGE) + first % PAGE) * HEAD + (nth * HEAD + dims)
        elif TILE == 2 * PAGE:
            page = tl.load(table + first // PAGE).to(tl.int64)
            next_page = tl.load(table + first // PAGE + 1, first + PAGE < end, other=0).to(tl.int64)
            places = tl.where(nth < PAGE, page, next_page) * (KV_HEADS * PAGE * HEAD) + (
                nth % PAGE * HEAD + dims
            )
        else:
            pages = tl.load(table + tokens // PAGE, tokens < end, other=0).to(tl.int64)
            places = (pages * (KV_HEADS * PAGE) + tokens % PAGE)[:, None] * HEAD + dims
        if MASKED:
            k = tl.load(keys + places, tokens[:, None] < end, other=0.0)
            v = tl.load(values + places, tokens[:, None] < end, other=0.0)
        else:
            k, v = tl.load(keys + places), tl.load(values + places)
        scores = tl.dot(q, k.to(q.dtype).T) * score_scale
        if WINDOW > 0:
            scores = tl.where(tokens[None, :] >= first_seen, scores, _UNSEEN)
        if MASKED:
            scores = tl.where(tokens[None, :] <= last_seen, scores, -math.inf)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(weights.to(q.dtype), v.to(q.dtype), total * fade[:, None])
        top, mass = new_top, mass * fade + tl.sum(weights, 1)
    return total, top, mass


@triton.jit
def _begin(
    queries: tl.tensor, mask: tl.tensor, keys: tl.tensor, ROWS: tl.constexpr, HEAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    q = tl.load(queries, mask, other=0.0)
    if keys.dtype.element_ty.is_fp8():
        q = q.to(tl.float16)  # the hardware widens fp8 to this type alone
    mass = tl.zeros((ROWS,), tl.float32)
    return q, tl.zeros((ROWS, HEAD), tl.float32), mass - math.inf, mass


@triton.jit
def _wait_unless_idle(end: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Idle programs make room at once, so that the next kernel can start."""
    if (end > 0) | (tl.program_id(0) == 0):
        wait_for_previous(CHAINED)


@triton.jit
def _decode(
    queries: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    score_scale: float,
    value_scale: float,
    work: tl.tensor,
    block_ids: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    arrivals: tl.tensor,
    shared_partials: tl.tensor,
    shared_log_masses: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One span of one request's context, for the query heads that share a KV head."""
    let_next_start(CHAINED)
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    fields = work + item * _WORK_WIDTH
    row, table, start, end = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    first_item, num_spans = tl.load(fields + 4), tl.load(fields + 5)
    shared_place, shared_spans = tl.load(fields + 7), tl.load(fields + 8)
    _wait_unless_idle(end, CHAINED)
    if end == 0:
        return
    first_seen = start
    if WINDOW > 0:
        first_seen = tl.maximum(tl.load(fields + 6) - WINDOW, 0)
        start = tl.maximum(start, tl.minimum(first_seen, end - 1) // TILE * TILE)
    heads, dims = tl.arange(0, ROWS), tl.arange(0, HEAD)[None, :]
    group = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP * HEAD
    own, real = heads[:, None] * HEAD + dims, heads[:, None] < GROUP
    q, total, top, mass = _begin(queries + group + own, real, keys, ROWS, HEAD)
    RUN: tl.constexpr = _PROMPT_ROWS // GROUP
    for span in range(shared_spans):
        program = (shared_place // RUN + span) * KV_HEADS + kv_head
        places = program * _PROMPT_ROWS + shared_place % RUN * GROUP + heads
        log_mass = tl.load(shared_log_masses + places, heads < GROUP, other=0.0)
        part = tl.load(shared_partials + places[:, None] * HEAD + dims, real, other=0.0)
        new_top = tl.maximum(top, log_mass)
        weight, fade = tl.exp2(log_mass - new_top), tl.exp2(top - new_top)
        total, top, mass = total * fade[:, None] + part * weight[:, None], new_top, mass * fade + weight
    keys, values = keys + kv_head * PAGE * HEAD, values + kv_head * PAGE * HEAD
    total, top, mass = _attend(
        q, total, top, mass, keys, values, block_ids + table, start, end, end - 1, first_seen, score_scale,
        KV_HEADS, HEAD, PAGE, TILE, MASKED=True, WINDOW=WINDOW,
    )  # fmt: skip
    total *= (value_scale / mass)[:, None]
    if num_spans == 1:
        tl.store(out + group + own, total, real)
        return

    tl.store(partials + tl.program_id(0) * GROUP * HEAD + own, total, real)
    tl.store(log_masses + tl.program_id(0) * GROUP + heads, top + tl.log2(mass), heads < GROUP)
    tl.debug_barrier()  # all threads have stored before one of them says so
    first = first_item * KV_HEADS + kv_head
    if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == num_spans - 1:
        tl.store(arrivals + first, 0)
        _merge(out + group, partials, log_masses, first, num_spans, KV_HEADS, GROUP, HEAD, BLOCK)


@triton.jit
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    first: tl.tensor,
    num_spans: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The last span to finish weighs them all, in a fixed order: the result does not depend on timing."""
    own = tl.arange(0, BLOCK)
    real = own < GROUP * HEAD
    total, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    top = mass - math.inf
    for begin in range(0, num_spans, _MERGED_AT_ONCE):
        for nth in tl.static_range(_MERGED_AT_ONCE):  # unrolled, so that the loads wait together
            places, there = (
                (first + (begin + nth) * KV_HEADS) * GROUP * HEAD + own,
                real & (begin + nth < num_spans),
            )
            log_mass = tl.load(log_masses + places // HEAD, there, other=-math.inf, cache_modifier=".cg")
            part = tl.load(partials + places, there, other=0.0, cache_modifier=".cg")
            new_top = tl.maximum(top, log_mass)
            weight, fade = tl.exp2(log_mass - new_top), tl.exp2(top - new_top)
            total, top, mass = total * fade + part * weight, new_top, mass * fade + weight
    tl.store(out + own, total / mass, real)


@triton.jit
def _prompt(
    queries: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    score_scale: float,
    value_scale: float,
    work: tl.tensor,
    block_ids: tl.tensor,
    sharers: tl.tensor,
    shared_partials: tl.tensor,
    shared_log_masses: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A run of one prompt's tokens, or of decodes over a span of their prefix, for one KV head."""
    let_next_start(CHAINED)
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    fields = work + item * _WORK_WIDTH
    row, table, start, end = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    num_sharers = tl.load(fields + 4)
    _wait_unless_idle(end, CHAINED)
    if end == 0:
        return
    nth, dims, is_shared = tl.arange(0, ROWS), tl.arange(0, HEAD)[None, :], num_sharers > 0
    tokens, heads = nth[:, None] // GROUP, nth[:, None] % GROUP
    real = tokens < tl.where(is_shared, num_sharers, end - start)
    rows = tl.where(is_shared, tl.load(sharers + row + tokens, real & is_shared, other=0), row + tokens)
    own = ((rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + heads) * HEAD + dims
    q, total, top, mass = _begin(queries + own, real, keys, ROWS, HEAD)
    keys, values = keys + kv_head * PAGE * HEAD, values + kv_head * PAGE * HEAD
    if WINDOW > 0:
        masked_from = tl.maximum(start + 1 - WINDOW, 0) // TILE * TILE
    else:
        masked_from = tl.where(is_shared, end, start) // TILE * TILE  # every query sees all before it
        first = tl.where(is_shared, start, 0) // TILE * TILE
        total, top, mass = _attend(
            q, total, top, mass, keys, values, block_ids + table, first, masked_from, 0, 0, score_scale,
            KV_HEADS, HEAD, PAGE, TILE, MASKED=False, WINDOW=0,
        )  # fmt: skip
    total, top, mass = _attend(
        q, total, top, mass, keys, values, block_ids + table, masked_from, end, start + tokens,
        start + tokens + 1 - WINDOW, score_scale, KV_HEADS, HEAD, PAGE, TILE, MASKED=True, WINDOW=WINDOW,
    )  # fmt: skip
    if is_shared:
        places = tl.program_id(0) * ROWS + nth
        tl.store(shared_partials + places[:, None] * HEAD + dims, total / mass[:, None], real)
        tl.store(shared_log_masses + places, top + tl.log2(mass))
    else:
        tl.store(out + own, total * (value_scale / mass)[:, None], real)


class SpanBuffers(NamedTuple):
    """Where the spans of a split context, and those of a shared prefix, leave their results."""

    partials: Tensor
    log_masses: Tensor
    arrivals: Tensor
    shared_partials: Tensor
    shared_log_masses: Tensor

    @classmethod
    def allocate(
        cls, heads: attention_work.Heads, kv_heads: int, head_size: int, device: torch.device
    ) -> "SpanBuffers":
        split = 2 * heads.extra_spans, kv_heads * heads.group  # a split request has at least two spans
        shared = attention_work.MOST_SHARED_ITEMS, kv_heads, attention_work.PROMPT_ROWS
        empty = functools.partial(torch.empty, dtype=torch.float32, device=device)
        arrivals = torch.zeros(split, dtype=torch.int32, device=device)
        return cls(empty(*split, head_size), empty(split), arrivals, empty(*shared, head_size), empty(shared))

    @property
    def extra_spans(self) -> int:
        return len(self.partials) // 2


def _decode_tiling(num_rows: int, cache: LayerCache) -> Tiling:
    """Few programs need each to be quick. Many need only enough bytes in flight, and more of them to fit."""
    is_fp8 = cache.keys.dtype == FP8
    return Tiling(64, 4, 5) if num_rows <= (8 if is_fp8 else 32) else Tiling(64, 2, 5 if is_fp8 else 3)


def attend_decodes(
    work: Tensor,
    queries: Tensor,
    out: Tensor,
    cache: LayerCache,
    block_ids: Tensor,
    buffers: SpanBuffers,
    reach: Reach,
) -> None:
    tiling = _decode_tiling(len(work) - buffers.extra_spans, cache)
    group = triton.next_power_of_2(queries.shape[1] // cache.keys.shape[1])
    extra = {"ROWS": max(16, group), "BLOCK": group * queries.shape[2]}
    _launch(_decode, queries, out, cache, work, block_ids, *buffers, tiling=tiling, reach=reach, **extra)


def attend_prompts(
    work: Tensor,
    sharers: Tensor,
    queries: Tensor,
    out: Tensor,
    cache: LayerCache,
    block_ids: Tensor,
    buffers: SpanBuffers,
    reach: Reach,
) -> None:
    tensors = block_ids, sharers, buffers.shared_partials, buffers.shared_log_masses
    extra = {"ROWS": attention_work.PROMPT_ROWS, "maxnreg": 128}  # so that two programs fit
    _launch(_prompt, queries, out, cache, work, *tensors, tiling=_PROMPT_TILING, reach=reach, **extra)


def _launch(
    kernel: triton.JITFunction,
    queries: Tensor,
    out: Tensor,
    cache: LayerCache,
    work: Tensor,
    *tensors: Tensor,
    tiling: Tiling,
    reach: Reach,
    **sizes: int,
) -> None:
    _, kv_heads, page, head_size = cache.keys.shape
    kernel[(len(work) * kv_heads,)](
        queries,
        out,
        cache.keys,
        cache.values,
        cache.key_scale * math.log2(math.e) * (head_size**-0.5 if reach.scale is None else reach.scale),
        cache.value_scale,
        work,
        *tensors,
        KV_HEADS=kv_heads,
        GROUP=queries.shape[1] // kv_heads,
        HEAD=head_size,
        PAGE=page,
        TILE=tiling.tokens,
        WINDOW=reach.window,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **sizes,
        **chained(),
    )
