"""A norm and RoPE on the queries and keys, and the write of keys and values to their pages."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchscope.engine.kernels.chain import chained, let_next_start, wait_for_previous
from batchscope.engine.kernels.rows import Product, load_product


class LayerCache(NamedTuple):
    """Both are [blocks, KV heads, tokens of a block, head size], and hold each value over its scale."""

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0
    value_scale: float = 1.0


class HeadNorms(NamedTuple):
    weights: Tensor | None = None  # [2, head size]: the queries' and the keys'
    eps: float = 0.0


@triton.jit
def _rotate_and_store(
    parts: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scale: float,
    value_scale: float,
    queries: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    norms: tl.tensor,
    eps: float,
    PARTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    Q_HEADS: tl.constexpr = KV_HEADS * GROUP
    HEADS: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    half = tl.arange(0, HEAD // 2)[None, :]
    is_value = heads >= Q_HEADS + KV_HEADS
    slot = tl.load(slots + row).to(tl.int64)
    if cos_sin is not None:
        angles = cos_sin + tl.load(positions + row).to(tl.int64) * HEAD + half
        cos, sin = tl.load(angles), tl.load(angles + HEAD // 2)
    if norms is not None:
        gains = norms + (heads >= Q_HEADS) * HEAD + half
        low_gain, high_gain = tl.load(gains), tl.load(gains + HEAD // 2)
    wait_for_previous(CHAINED)

    columns = heads * HEAD + half
    low = load_product(parts, scales, bias, columns, heads < HEADS, PARTS, HEADS * HEAD)
    high = load_product(parts, scales, bias, columns + HEAD // 2, heads < HEADS, PARTS, HEADS * HEAD)
    if norms is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD + eps)
        low = tl.where(is_value, low, low * factor * low_gain)
        high = tl.where(is_value, high, high * factor * high_gain)
    if cos_sin is not None:
        low, high = (
            tl.where(is_value, low, low * cos - high * sin),
            tl.where(is_value, high, high * cos + low * sin),
        )
    query = queries + row * Q_HEADS * HEAD + columns
    tl.store(query, low, heads < Q_HEADS)
    tl.store(query + HEAD // 2, high, heads < Q_HEADS)

    kv_head = heads - tl.where(is_value, Q_HEADS + KV_HEADS, Q_HEADS)
    place = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * HEAD + half
    shrink = 1 / tl.where(is_value, value_scale, key_scale)
    low, high = (low * shrink).to(keys.dtype.element_ty), (high * shrink).to(keys.dtype.element_ty)
    kept = (slot >= 0) & (heads >= Q_HEADS) & (heads < HEADS)
    tl.store(keys + place, low, kept & ~is_value)
    tl.store(keys + place + HEAD // 2, high, kept & ~is_value)
    tl.store(values + place, low, kept & is_value)
    tl.store(values + place + HEAD // 2, high, kept & is_value)


def rotate_and_store(
    qkv: Product,
    cache: LayerCache,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor | None,
    dtype: torch.dtype,
    norms: HeadNorms,
) -> Tensor:
    """Gives the queries, as [tokens, heads, head size]. A row whose slot is -1 writes no page."""
    num_parts, num_rows, width = qkv.parts.shape
    _, kv_heads, page, head_size = cache.keys.shape
    heads, block_heads = width // head_size, 16
    queries = torch.empty(num_rows, heads - 2 * kv_heads, head_size, dtype=dtype, device=slots.device)
    _rotate_and_store[num_rows, triton.cdiv(heads, block_heads)](
        *qkv,
        *cache,
        queries,
        positions,
        slots,
        cos_sin,
        *norms,
        PARTS=num_parts,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads - 2,
        HEAD=head_size,
        PAGE=page,
        BLOCK_HEADS=block_heads,
        num_warps=head_size // 32,
        **chained(),
    )
    return queries
