"""SiLU of the gate times the up projection, and the cast to fp8."""

import torch
import triton
import triton.language as tl

from batchscope.engine.kernels.chain import chained, let_next_start, wait_for_previous
from batchscope.engine.kernels.rows import Product, Rows, load_product, store_row, warps_for


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return tl.fdiv(gate * up, 1 + tl.exp(-gate))


@triton.jit
def _activate(
    parts: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(CHAINED)
    gate = load_product(parts, scales, bias, columns, columns < WIDTH, PARTS, 2 * WIDTH)
    up = load_product(parts, scales, bias, columns + WIDTH, columns < WIDTH, PARTS, 2 * WIDTH)
    store_row(out, out_scales, gated(gate, up), columns, WIDTH)


def silu_and_mul(gate_up: Product, dtype: torch.dtype) -> Rows:
    num_parts, num_rows, both = gate_up.parts.shape
    out = Rows.empty(num_rows, both // 2, dtype, gate_up.parts.device)
    block = 2048 if out.scales is None else triton.next_power_of_2(both // 2)
    _activate[num_rows, triton.cdiv(both // 2, block)](
        *gate_up,
        *out,
        PARTS=num_parts,
        WIDTH=both // 2,
        BLOCK=block,
        num_warps=warps_for(block, 16 if out.scales is None else 32),
        **chained(),
    )
    return out
