"""A matmul for one row, with the norm before it and SiLU or the residual add after it.

Programs are small and many, and each loads all its weights before it waits. So the memory stays busy while
the kernels before it end; fetching later weights into the L2 cache too is up to 10% slower. The row is never
rounded to fp8.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from batchscope.engine.kernels.activation import gated
from batchscope.engine.kernels.chain import chained, let_next_start, wait_for_previous
from batchscope.engine.kernels.routing import Choice
from batchscope.engine.kernels.rows import load_scales, scale_sizes, warps_for
from batchscope.engine.models.config import FP8_BLOCK
from batchscope.engine.models.kernels import Linear

# Of a program, tuned on an H100.
_TILE_BYTES = 64 << 10
_MOST_WEIGHTS_PER_THREAD, _MOST_INPUTS_PER_THREAD = 256, 32


class Row(NamedTuple):
    values: Tensor
    gain: Tensor | None = None  # of the RMSNorm that it has yet to pass
    eps: float = 0.0


@triton.jit
def _multiply(
    x: tl.tensor,
    gain: tl.tensor,
    eps: float,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    RANKS: tl.constexpr,
    JOINED: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The row is cut into pieces that have one scale each.

    It passes RANKS experts side by side, or runs over the inputs of JOINED experts one after another.
    """
    PER_MATRIX: tl.constexpr = INPUTS // PIECE
    tile, rank = tl.program_id(0) // RANKS, tl.program_id(0) % RANKS
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    if GATED:  # each of the gate's columns lies beside its own of the up projection
        columns = columns // 2 + columns % 2 * (OUTPUTS // 2)
    pieces = tl.arange(0, PIECES)[:, None, None]  # first, or Triton deals the columns to different warps
    # Eight values a thread, in fp8 too, so that weights and inputs lie alike.
    within = tl.max_contiguous(tl.arange(0, PIECE), min(8, PIECE))[None, None, :]
    real, matrix = pieces < JOINED * PER_MATRIX, 0
    if chosen is not None and GATED:
        wait_for_previous(CHAINED)  # so the projection down finds the choice made as it starts
        matrix = tl.load(chosen + rank).to(tl.int64)
    elif chosen is not None:
        matrix = tl.load(chosen + pieces // PER_MATRIX, real, other=0, cache_modifier=".cg").to(tl.int64)
    let_next_start(CHAINED)
    firsts = (pieces % PER_MATRIX if JOINED > 1 else pieces) * PIECE
    rows = (matrix * OUTPUTS + columns[None, :, None]) * INPUTS
    weights = tl.load(weight + rows + firsts + within, real, other=0.0, eviction_policy="evict_first")
    BY_PIECE: tl.constexpr = scales is not None and SCALE_BLOCKS * JOINED > 1
    if BY_PIECE:
        own = tl.where(real, firsts, 0)
        scale = load_scales(scales, matrix, columns[None, :, None], own, SCALE_ROWS, SCALE_BLOCKS)
    elif scales is not None:
        scale = load_scales(scales, matrix, columns, 0, SCALE_ROWS, 1)
    wait_for_previous(CHAINED)

    values, factor = tl.load(x + pieces * PIECE + within, real, other=0.0).to(tl.float32), 1.0
    if gain is not None:
        factor = tl.rsqrt(tl.sum(tl.reshape(values * values, (PIECES * PIECE,))) / INPUTS + eps)
        values *= tl.load(gain + pieces * PIECE + within, real, other=0.0).to(tl.float32)
    products = weights.to(tl.float32) * values
    if BY_PIECE:
        products *= scale
    total = tl.sum(tl.reshape(tl.permute(products, (1, 0, 2)), (COLUMNS, PIECES * PIECE)), 1) * factor
    if scales is not None and not BY_PIECE:
        total *= scale
    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (COLUMNS // 2, 2)))
        share = 1.0 if chosen is None else tl.load(shares + rank)
        first = (rank * OUTPUTS + tile * COLUMNS) // 2
        tl.store(out + first + tl.arange(0, COLUMNS // 2), gated(gate, up) * share)
    else:
        tl.store(out + columns, total + tl.load(out + columns).to(tl.float32) if ADDS else total)


def multiply(x: Row, linear: Linear) -> Tensor:
    return _launch(x, linear, None, x.values.new_empty(1, len(linear.weight)))


def multiply_gated(x: Row, gate_up: Linear, choice: Choice | None = None) -> Tensor:
    """Of experts, the chosen ones' results lie side by side, each weighed by its share."""
    width = gate_up.weight.shape[-2] // 2 * (len(choice.experts) if choice else 1)
    return _launch(x, gate_up, choice, x.values.new_empty(1, width), is_gated=True)


def add_product(x: Row, linear: Linear, residual: Tensor, choice: Choice | None = None) -> None:
    """With a choice, it must be launched right after `multiply_gated`."""
    _launch(x, linear, choice, residual, adds=True)


def _launch(
    x: Row, linear: Linear, choice: Choice | None, out: Tensor, *, is_gated: bool = False, adds: bool = False
) -> Tensor:
    (outputs, inputs), tile_weights = linear.weight.shape[-2:], _TILE_BYTES // linear.weight.itemsize
    width, piece = triton.next_power_of_2(x.values.shape[1]), min(FP8_BLOCK, inputs & -inputs)
    # A small matrix, such as a router, must still be spread over the device.
    most = triton.next_power_of_2(outputs // 256)
    columns = max(1 + is_gated, min(tile_weights // width, outputs & -outputs, most))
    ranks = len(choice.experts) if choice and is_gated else 1
    _multiply[(outputs // columns * ranks,)](
        *x,
        linear.weight,
        linear.scale,
        linear.bias,
        *(choice or (None, None)),
        out,
        OUTPUTS=outputs,
        INPUTS=inputs,
        **scale_sizes(linear),
        COLUMNS=columns,
        PIECES=width // piece,
        PIECE=piece,
        RANKS=ranks,
        JOINED=x.values.shape[1] // inputs,
        GATED=is_gated,
        ADDS=adds,
        num_warps=warps_for(
            columns * width, min(_MOST_WEIGHTS_PER_THREAD, _MOST_INPUTS_PER_THREAD * columns)
        ),
        **chained(),
    )
    return out
