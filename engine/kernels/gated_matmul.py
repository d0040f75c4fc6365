"""The gate and up projections for many rows, with SiLU applied before the product leaves the registers.

The other projections stay with cuBLAS: the card is at its power limit, and this kernel gains nothing there.
"""

import math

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
    wait_for_previous,
)

_ROWS, _COLUMNS, _STEP = 128, 128, 64  # of a tile; it has as many columns again for the up projection
_BAND = tl.constexpr(16)  # tiles of rows that stay in the L2 cache while the weights pass by
_LEAST_FILL = 0.73  # of its waves of tiles by real work; below it cuBLAS, with its many tile sizes, wins


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    num_rows: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x.block_shape[0]
    STEP: tl.constexpr = x.block_shape[1]
    COLUMNS: tl.constexpr = out.block_shape[1]
    ACROSS: tl.constexpr = OUTPUTS // COLUMNS
    down = tl.cdiv(num_rows, ROWS)
    wait_for_previous(CHAINED)
    # Flattened, the next tile's loads begin while this one is stored.
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        band, within = tile // (_BAND * ACROSS) * _BAND, tile % (_BAND * ACROSS)
        height = min(down - band, _BAND)
        row, column = (band + within % height) * ROWS, within // height * COLUMNS
        total = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for step in range(INPUTS // STEP):
            rows = x.load([row, step * STEP])
            total = tl.dot(rows, weight.load([0, column, step * STEP]).reshape(2 * COLUMNS, STEP).T, total)
        gate, up = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLUMNS)), (0, 2, 1)))
        out.store([row, column], gated(gate, up).to(out.dtype))
    let_next_start(CHAINED)


def serves(num_rows: int, weight: Tensor) -> bool:
    across, rest = divmod(len(weight), 2 * _COLUMNS)
    if num_rows <= _ROWS or rest or weight.shape[1] % _STEP or not is_hopper():
        return False
    waves = math.ceil(math.ceil(num_rows / _ROWS) * across / multiprocessors())
    return num_rows / _ROWS * across >= _LEAST_FILL * waves * multiprocessors()


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    (num_rows, inputs), outputs = x.shape, len(weight) // 2
    out = x.new_empty(num_rows, outputs)
    _multiply[(multiprocessors(),)](
        TensorDescriptor.from_tensor(x, [_ROWS, _STEP]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, _COLUMNS, _STEP]),
        TensorDescriptor.from_tensor(out, [_ROWS, _COLUMNS]),
        num_rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        num_warps=8,
        num_stages=3,
        **chained(),
    )
    return out
