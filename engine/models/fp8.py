"""The fp8 scheme: e4m3, with scales for the weights, each token's input, and each layer's K and V.

No scale needs calibration data. A matrix's scales are [1 or its outputs, 1 or its blocks of inputs].
"""

import math

import torch
from torch import Tensor

from batchscope.engine.models.config import FP8_BLOCK

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
LEAST_SCALE = 1e-20  # for a row of zeros


def to_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


def scale_of(largest: Tensor) -> Tensor:
    return (largest.float() / FP8_MAX).clamp_(min=LEAST_SCALE)


def widen(weight: Tensor, scale: Tensor) -> Tensor:
    """To float32."""
    if scale.shape[-1] > 1:
        scale = scale.repeat_interleave(FP8_BLOCK, dim=-1)[..., : weight.shape[-1]]
    return weight.float() * scale


def round_rows(x: Tensor) -> Tensor:
    """What a matmul sees of its input, in float32."""
    scales = scale_of(x.abs().amax(dim=-1, keepdim=True))
    return to_fp8(x, scales).float() * scales


def kv_scales(
    qkv: Tensor, bias: Tensor | None, norm: Tensor, kv_size: int, head_norms: Tensor | None = None
) -> tuple[float, float]:
    """Scales at which no key or value can overflow, whatever the text.

    A normalized input has the length sqrt(hidden size), which bounds its product with each row. RoPE may
    turn two numbers of a key into one.
    """
    bounds = (qkv[-2 * kv_size :].float() * norm.float()).norm(dim=1) * math.sqrt(len(norm))
    if bias is not None:
        bounds += bias[-2 * kv_size :].float().abs()
    keys, values = scale_of(bounds.view(2, kv_size).amax(dim=1)).tolist()
    if head_norms is not None:  # a normalized key has a set length, which RoPE keeps
        return scale_of(head_norms[1].float().abs().max() * math.sqrt(head_norms.shape[1])).item(), values
    return keys * math.sqrt(2), values
