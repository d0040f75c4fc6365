"""Multiply each expert's rows by its weights, in one launch. A program finds its own tile from the counts."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from batchscope.engine.kernels.activation import gated
from batchscope.engine.kernels.chain import chained, is_hopper, let_next_start, wait_for_previous
from batchscope.engine.kernels.routing import Routes
from batchscope.engine.kernels.rows import Rows, load_scales, scale_sizes
from batchscope.engine.models.config import FP8_BLOCK
from batchscope.engine.models.kernels import Linear

_LEAST_SHARED_BYTES = 96 << 10  # that a program may have, from Ampere on


class Tiling(NamedTuple):
    rows: int
    outputs: int  # gated, half of them are the gate's
    input_bytes: int
    stages: int
    warps: int = 4


# By the most rows that the mean expert has: for the gated projection, and for the one down.
# Tuned on an H100 with Qwen3-30B-A3B's shape.
TILINGS = {
    0.25: (Tiling(16, 128, 256, 4), Tiling(16, 64, 256, 3)),
    8: (Tiling(16, 64, 512, 3), Tiling(16, 128, 256, 3)),
    32: (Tiling(64, 128, 256, 4), Tiling(64, 128, 128, 3)),
    1 << 30: (Tiling(128, 256, 128, 3, 8), Tiling(128, 256, 128, 4, 8)),
}


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int32,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    GATED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, first_column = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS
    experts = tl.arange(0, BLOCK_EXPERTS)
    wait_for_previous(CHAINED)
    let_next_start(CHAINED)
    if counts is None:
        every_count = tl.where(experts == 0, num_rows, 0)
    else:
        every_count = tl.load(counts + experts, experts < EXPERTS, other=0)
    tiles = tl.cdiv(every_count, ROWS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert < EXPERTS:
        places = (tile - tl.sum(tl.where(is_before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        count = tl.sum(tl.where(experts == expert, every_count, 0))
        # Places past the count repeat the last, so that no load needs a mask.
        pair = tl.minimum(places, count - 1)
        if pairs is not None:
            pair = tl.load(pairs + expert * num_rows + pair)
        row = pair % num_rows if GATED else pair
        column = (first_column + tl.arange(0, COLUMNS)) % OUTPUTS
        if GATED:  # each of the gate's columns lies beside its own of the up projection
            column = column // 2 + column % 2 * (OUTPUTS // 2)
        inputs = tl.arange(0, STEP)
        rows = x + row[:, None].to(tl.int64) * INPUTS + inputs[None, :]
        weights = weight + (expert.to(tl.int64) * OUTPUTS + column[None, :]) * INPUTS + inputs[:, None]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        if x_scales is not None:
            scale = load_scales(weight_scales, expert, column, 0, SCALE_ROWS, SCALE_BLOCKS)
        for done in range(0, INPUTS, STEP):
            if SCALE_BLOCKS > 1:  # the sum is kept over the latest scale, since two sums would not fit
                latest = load_scales(weight_scales, expert, column, done, SCALE_ROWS, SCALE_BLOCKS)
                total, scale = total * tl.fdiv(scale, latest)[None, :], latest
            total = tl.dot(tl.load(rows + done), tl.load(weights + done), total)
        if x_scales is not None:
            total *= tl.load(x_scales + row)[:, None] * scale[None, :]
        WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
        if GATED:
            gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
            result, columns = gated(gate, up), first_column // 2 + tl.arange(0, COLUMNS // 2)
        else:
            result = total if shares is None else total * tl.load(shares + pair)[:, None]
            columns = first_column + tl.arange(0, COLUMNS)
        is_kept = (places < count)[:, None] & (columns < WIDTH)[None, :]
        tl.store(out + pair[:, None].to(tl.int64) * WIDTH + columns[None, :], result, is_kept)


def multiply(x: Rows, linear: Linear, routes: Routes | None, out: Tensor, *, is_gated: bool) -> None:
    """`out` has a row for each pair. Gated, `x` has one for each token. Else each is weighed by its share.

    Without routes it is a plain matmul, for weights whose scales are by blocks.
    """
    (outputs, inputs), sizes = linear.weight.shape[-2:], scale_sizes(linear)
    experts, num_rows = routes.pairs.shape if routes else (1, len(x.values))
    num_pairs = routes.shares.numel() if routes else num_rows
    tiling = next(both for rows, both in TILINGS.items() if num_pairs <= rows * experts)[not is_gated]
    stage_bytes = (tiling.rows + tiling.outputs) * tiling.input_bytes
    step = min(tiling.input_bytes // linear.weight.itemsize, inputs & -inputs)
    most_tiles = min(experts, num_pairs) + (num_pairs - 1) // tiling.rows
    _multiply[(most_tiles * triton.cdiv(outputs, tiling.outputs),)](
        *x,
        linear.weight,
        linear.scale,
        *(routes or (None, None, None)),
        out,
        num_rows,
        EXPERTS=experts,
        BLOCK_EXPERTS=triton.next_power_of_2(experts),
        OUTPUTS=outputs,
        INPUTS=inputs,
        **sizes,
        ROWS=tiling.rows,
        COLUMNS=tiling.outputs,
        STEP=min(step, FP8_BLOCK) if sizes["SCALE_BLOCKS"] > 1 else step,
        GATED=is_gated,
        num_warps=tiling.warps,
        num_stages=tiling.stages if is_hopper() else min(tiling.stages, _LEAST_SHARED_BYTES // stage_bytes),
        **chained(),
    )
