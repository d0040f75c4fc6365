"""Copy keys and values out of their pages, token after token, in the type of the queries."""

import triton
import triton.language as tl
from torch import Tensor

from batchscope.engine.kernels.rope import LayerCache

_TOKENS = 32  # of a program


@triton.jit(do_not_specialize=["num_tokens"])
def _gather(
    keys: tl.tensor,
    values: tl.tensor,
    key_scale: float,
    value_scale: float,
    slots: tl.tensor,
    out_keys: tl.tensor,
    out_values: tl.tensor,
    num_tokens: tl.int32,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens, kv_head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1)
    real, dims = tokens < num_tokens, tl.arange(0, HEAD)[None, :]
    slot = tl.load(slots + tokens, real, other=0).to(tl.int64)
    source = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * HEAD + dims
    target = (tokens * KV_HEADS + kv_head) * HEAD + dims
    k, v = tl.load(keys + source, real), tl.load(values + source, real)
    tl.store(out_keys + target, k.to(tl.float32) * key_scale, real)
    tl.store(out_values + target, v.to(tl.float32) * value_scale, real)


def gather(cache: LayerCache, slots: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """`out` is [2, at least so many tokens, KV heads, head size]. Gives the parts that it fills."""
    (_, kv_heads, page, head_size), (keys, values) = cache.keys.shape, out[:, : len(slots)]
    _gather[triton.cdiv(len(slots), _TOKENS), kv_heads](
        *cache, slots, keys, values, len(slots), kv_heads, head_size, page, _TOKENS
    )
    return keys, values
