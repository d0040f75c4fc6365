"""A matmul for few rows, where the time goes on reading the weights.

It starts reading them while the kernel before still runs, and leaves the sum of a split product to the next.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from batchscope.engine.kernels.activation import gated
from batchscope.engine.kernels.chain import (
    chained,
    is_hopper,
    let_next_start,
    multiprocessors,
    prefetch,
    wait_for_previous,
)
from batchscope.engine.kernels.rows import Rows, load_scales, scale_sizes
from batchscope.engine.models.kernels import Linear

_LEAST_FILL = 0.7  # of the device by one wave of programs; cuBLAS takes the shapes that fill less, or more


class Tiling(NamedTuple):
    outputs: int
    input_bytes: int
    stages: int
    per_multiprocessor: int = 1  # programs whose stages fit in its shared memory
    parts: int = 1  # of the inputs, each summed by other programs
    ahead: int = 4  # cache lines of each output's weights, fetched before the wait
    least_inputs: int = 0


# By a tile's rows and whether it is gated. Tuned on an H100 with Llama-3.1-8B's shapes.
_TILINGS = {
    (16, False): Tiling(64, 512, 5, ahead=8),
    (32, False): Tiling(64, 512, 4, ahead=8),
    (64, False): Tiling(64, 256, 6),
    (128, False): Tiling(64, 256, 4, least_inputs=8192),
    (16, True): Tiling(128, 256, 3),
    (32, True): Tiling(64, 128, 5, 2),
    (64, True): Tiling(64, 128, 4, 2),
    (128, True): Tiling(64, 128, 3, 2, ahead=2),
}


@triton.jit(do_not_specialize=["num_rows"])
def _stream(
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    PARTS: tl.constexpr,
    AHEAD: tl.constexpr,
    GATED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The weights are the left operand, which the tensor cores want at least 64 high."""
    ROWS: tl.constexpr = x_tiles.block_shape[0]
    STEP: tl.constexpr = x_tiles.block_shape[1]
    COLUMNS: tl.constexpr = weight_tiles.block_shape[0]
    part, column = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS * COLUMNS
    rows, columns = tl.arange(0, ROWS)[None, :], column + tl.arange(0, COLUMNS)[:, None]
    first = part * (INPUTS // PARTS)
    lines = (
        weight + columns * INPUTS + first + tl.arange(0, AHEAD)[None, :] * (64 if x_scales is None else 128)
    )
    prefetch(lines, CHAINED)
    if GATED:
        prefetch(lines + OUTPUTS * INPUTS, CHAINED)
    wait_for_previous(CHAINED)
    total, up = tl.zeros((COLUMNS, ROWS), tl.float32), tl.zeros((COLUMNS, ROWS), tl.float32)
    for done in range(0, INPUTS // PARTS, STEP):
        x, weights = x_tiles.load([0, first + done]), weight_tiles.load([column, first + done])
        if GATED:
            up_weights = weight_tiles.load([OUTPUTS + column, first + done])
        total = tl.dot(weights, x.T, total)
        if GATED:
            up = tl.dot(up_weights, x.T, up)
    let_next_start(CHAINED)  # any sooner, and what the next matmul fetches would be evicted
    if x_scales is not None:
        by_row = tl.load(x_scales + rows, rows < num_rows, other=0.0)
        total *= by_row * load_scales(weight_scales, 0, columns, 0, SCALE_ROWS, SCALE_BLOCKS)
        if GATED:
            up *= by_row * load_scales(weight_scales, 0, OUTPUTS + columns, 0, SCALE_ROWS, SCALE_BLOCKS)
    if GATED:
        total = gated(total, up)
    tl.store(out + (part * num_rows + rows) * OUTPUTS + columns, total, rows < num_rows)


def tiling_for(num_rows: int, linear: Linear, *, is_gated: bool) -> Tiling | None:
    """None where cuBLAS does better, or is not known to do worse."""
    tiling, weight = _TILINGS.get((_tile_rows(num_rows), is_gated)), linear.weight
    if tiling is None or not is_hopper() or weight.shape[1] < tiling.least_inputs or linear.has_blocks:
        return None
    (programs, rest), inputs = divmod(len(weight), tiling.outputs * (1 + is_gated)), weight.shape[1]
    room = multiprocessors() * tiling.per_multiprocessor
    for parts in (1,) if is_gated else (1, 2, 4):
        if (
            _LEAST_FILL <= programs * parts / room <= 1
            and not rest
            and inputs * weight.itemsize % (parts * 1024) == 0
        ):
            return tiling._replace(parts=parts)
    return None


def stream(x: Rows, linear: Linear, tiling: Tiling, dtype: torch.dtype, *, is_gated: bool) -> Tensor:
    """[parts, rows, outputs], with no bias. Gated, it is SiLU of the first half's product times the other."""
    weight, step = linear.weight, tiling.input_bytes // linear.weight.itemsize
    (num_rows, inputs), outputs = x.values.shape, len(weight) // (1 + is_gated)
    out = weight.new_empty(
        tiling.parts, num_rows, outputs, dtype=torch.float32 if tiling.parts > 1 else dtype
    )
    _stream[(outputs // tiling.outputs * tiling.parts,)](
        TensorDescriptor.from_tensor(x.values, [_tile_rows(num_rows), step]),
        TensorDescriptor.from_tensor(weight, [tiling.outputs, step]),
        weight,
        x.scales,
        linear.scale,
        out,
        num_rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        **scale_sizes(linear),
        PARTS=tiling.parts,
        AHEAD=tiling.ahead,
        GATED=is_gated,
        num_stages=tiling.stages,
        **chained(),
    )
    return out


def _tile_rows(num_rows: int) -> int:
    return max(16, 1 << (num_rows - 1).bit_length())
