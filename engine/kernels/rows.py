"""What passes between a matmul and its neighbours, which do its cheap parts as they read and write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchscope.engine.models import fp8
from batchscope.engine.models.config import FP8_BLOCK
from batchscope.engine.models.kernels import Linear

FP8_MAX = tl.constexpr(fp8.FP8_MAX)
_LEAST_SCALE = tl.constexpr(fp8.LEAST_SCALE)
_BLOCK = tl.constexpr(FP8_BLOCK)


class Rows(NamedTuple):
    """A matmul's input. In fp8 each row has a scale."""

    values: Tensor
    scales: Tensor | None = None

    @classmethod
    def empty(cls, num_rows: int, width: int, dtype: torch.dtype, device: torch.device) -> "Rows":
        scales = torch.empty(num_rows, dtype=torch.float32, device=device) if dtype == fp8.FP8 else None
        return cls(torch.empty(num_rows, width, dtype=dtype, device=device), scales)


class Product(NamedTuple):
    """A matmul's unfinished output: `parts.sum(0) * scales[:, None] + bias`."""

    parts: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None


@triton.jit
def load_product(
    parts: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """These columns in float32. The grid's first axis must be the rows."""
    row = tl.program_id(0).to(tl.int64)
    total = tl.load(parts + row * WIDTH + columns, mask, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + (part * tl.num_programs(0) + row) * WIDTH + columns, mask, other=0.0)
    if scales is not None:
        total *= tl.load(scales + row)
    if bias is not None:
        total += tl.load(bias + columns, mask, other=0.0).to(tl.float32)
    return total


@triton.jit
def store_row(
    values: tl.tensor, scales: tl.tensor, x: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """With scales, `x` must be the whole row."""
    row = tl.program_id(0).to(tl.int64)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x)) / FP8_MAX, _LEAST_SCALE)
        tl.store(scales + row, scale)
        x *= 1 / scale
    tl.store(values + row * WIDTH + columns, x.to(values.dtype.element_ty), columns < WIDTH)


@triton.jit
def load_scales(
    scales: tl.tensor,
    matrix: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Of the weights at these places."""
    places = (matrix * SCALE_ROWS + outputs % SCALE_ROWS) * SCALE_BLOCKS
    return tl.load(scales + (places + inputs // _BLOCK if SCALE_BLOCKS > 1 else places))


def scale_sizes(linear: Linear) -> dict[str, int]:
    rows, blocks = (1, 1) if linear.scale is None else linear.scale.shape[-2:]
    return {"SCALE_ROWS": rows, "SCALE_BLOCKS": blocks}


def warps_for(num_values: int, per_thread: int) -> int:
    return min(32, max(1, num_values // (32 * per_thread)))
