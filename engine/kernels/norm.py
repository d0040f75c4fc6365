"""The residual add, RMSNorm and the cast to fp8, in one pass over a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchscope.engine.kernels.chain import chained, let_next_start, wait_for_previous
from batchscope.engine.kernels.rows import Product, Rows, load_product, store_row, warps_for
from batchscope.engine.models.fp8 import FP8


@triton.jit
def _norm(
    residual: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    part_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    eps: float,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if weight is not None:
        gain = tl.load(weight + columns, inside, other=0.0)
    wait_for_previous(CHAINED)
    row = residual + tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(row, inside, other=0.0).to(tl.float32)
    if parts is not None:
        x += load_product(parts, part_scales, bias, columns, inside, PARTS, WIDTH)
        tl.store(row, x, inside)
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain.to(tl.float32)
    store_row(out, out_scales, x, columns, WIDTH)


def add_and_norm(
    residual: Tensor, addend: Product | None, weight: Tensor | None, eps: float, dtype: torch.dtype
) -> Rows:
    """Add to `residual` in place, and give the sum normalized."""
    num_rows, width = residual.shape
    out, block = Rows.empty(num_rows, width, dtype, residual.device), triton.next_power_of_2(width)
    _norm[(num_rows,)](
        residual,
        weight,
        *(addend or (None, None, None)),
        *out,
        eps,
        PARTS=len(addend.parts) if addend else 0,
        WIDTH=width,
        BLOCK=block,
        num_warps=warps_for(block, 8 if addend and len(addend.parts) > 1 else 16),
        **chained(),
    )
    return out


def quantize_rows(x: Tensor) -> Rows:
    return add_and_norm(x, None, None, 0.0, FP8)
