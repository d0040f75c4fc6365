"""A layer's stretches as cuBLAS calls and our fused kernels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from batchscope.engine.executors.cuda_attention import CudaAttention
from batchscope.engine.kernels import activation, expert_matmul, gated_matmul, matvec, norm, thin_matmul
from batchscope.engine.kernels.rope import HeadNorms
from batchscope.engine.kernels.routing import choose_experts, choose_for_one
from batchscope.engine.kernels.rows import Product, Rows
from batchscope.engine.models.fp8 import FP8
from batchscope.engine.models.kernels import Experts, Linear, Rotation


class Unnormed(NamedTuple):
    residual: Tensor
    addend: Product | None
    weight: Tensor


# A norm, or the SiLU of a Product, waits for the matmul that reads it: that one's weights set its type.
Input = Tensor | Unnormed | Product


class FusedKernels:
    def __init__(self, eps: float, dtype: torch.dtype, device: torch.device) -> None:
        self._eps = eps
        self._dtype = dtype
        self._one = torch.ones((), device=device)

    def norm(self, residual: Tensor, weight: Tensor) -> Input:
        return Unnormed(residual, None, weight)

    def attend(
        self,
        x: Input,
        qkv: Linear,
        rotation: Rotation,
        attention: CudaAttention,
        layer: int,
        head_norms: Tensor | None = None,
    ) -> Tensor:
        if row := self._only_row(x):
            product = Product(matvec.multiply(row, qkv)[None])
        else:
            product = self._multiply(self._rows(x, qkv.weight.dtype), qkv)
        norms = HeadNorms(head_norms, self._eps)
        return attention.rotate_and_attend(layer, product, rotation.cos_sin, norms).flatten(1)

    def add_and_norm(self, x: Input, linear: Linear, residual: Tensor, weight: Tensor) -> Input:
        if row := self._only_row(x):
            matvec.add_product(row, linear, residual)
            return Unnormed(residual, None, weight)
        rows = self._rows(x, linear.weight.dtype)
        if linear.scale is None and linear.bias is None and not _tiling(rows, linear):
            residual.addmm_(rows.values, linear.weight.T)  # the arithmetic hides the residual's read
            return Unnormed(residual, None, weight)
        return Unnormed(residual, self._multiply(rows, linear), weight)

    def gated(self, x: Input, gate_up: Linear) -> Input:
        if row := self._only_row(x):
            return matvec.multiply_gated(row, gate_up)
        rows = self._rows(x, gate_up.weight.dtype)
        if gate_up.bias is None:
            if tiling := _tiling(rows, gate_up, is_gated=True):
                return thin_matmul.stream(rows, gate_up, tiling, self._dtype, is_gated=True)[0]
            if gate_up.scale is None and gated_matmul.serves(len(rows.values), gate_up.weight):
                return gated_matmul.multiply(rows.values, gate_up.weight)
        return self._multiply(rows, gate_up)

    def mix_and_norm(
        self, x: Input, experts: Experts, attention: CudaAttention, residual: Tensor, weight: Tensor
    ) -> Input:
        if row := self._only_row(x):
            choice = choose_for_one(matvec.multiply(row, Linear(experts.router, None)), experts.routing)
            gated = matvec.multiply_gated(row, experts.gate_up, choice)
            matvec.add_product(matvec.Row(gated), experts.down, residual, choice)
            return Unnormed(residual, None, weight)
        x = self.finished(x)  # the router's input is never quantized
        slots = attention.inputs.slots  # they mark a graph's padding. Fewer rows than slots have none
        logits = functional.linear(x, experts.router)
        routes = choose_experts(logits, experts.routing, slots if len(slots) == len(x) else None)
        gated = x.new_empty(routes.shares.numel(), experts.down.weight.shape[2])
        parts = x.new_empty(experts.routing.active, *x.shape)
        for rows, linear, out in ((x, experts.gate_up, gated), (gated, experts.down, parts)):
            expert_matmul.multiply(
                self._rows(rows, linear.weight.dtype), linear, routes, out, is_gated=out is gated
            )
        return Unnormed(residual, Product(parts), weight)

    def finished(self, x: Input) -> Tensor:
        return self._rows(x, self._dtype).values

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        row = self._only_row(hidden)
        return matvec.multiply(row, Linear(head, None)) if row else functional.linear(hidden, head)

    def _only_row(self, x: Input) -> matvec.Row | None:
        if isinstance(x, Unnormed) and x.addend is None and len(x.residual) == 1:
            return matvec.Row(x.residual, x.weight, self._eps)
        return matvec.Row(x) if isinstance(x, Tensor) and len(x) == 1 else None

    def _rows(self, x: Input, dtype: torch.dtype) -> Rows:
        if isinstance(x, Unnormed):
            return norm.add_and_norm(*x, self._eps, dtype)
        if isinstance(x, Product):
            return activation.silu_and_mul(x, dtype)
        return norm.quantize_rows(x) if dtype == FP8 else Rows(x)

    def _multiply(self, x: Rows, linear: Linear) -> Product:
        if tiling := _tiling(x, linear):
            return Product(
                thin_matmul.stream(x, linear, tiling, self._dtype, is_gated=False), None, linear.bias
            )
        if linear.scale is None or x.scales is None:
            return Product(functional.linear(x.values, linear.weight)[None], None, linear.bias)
        if linear.has_blocks:
            parts = linear.weight.new_empty(1, len(x.values), len(linear.weight), dtype=self._dtype)
            expert_matmul.multiply(x, linear, None, parts, is_gated=False)
            return Product(parts, None, linear.bias)
        # With one scale cuBLAS is quickest, and the next kernel applies the rows'. float16 would overflow.
        is_whole = len(linear.scale) == 1
        scales = (
            (self._one, linear.scale[0, 0]) if is_whole else (x.scales[:, None], linear.scale.view(1, -1))
        )
        out = torch._scaled_mm(
            x.values, linear.weight.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        return Product(out[None], x.scales if is_whole else None, linear.bias)


def _tiling(x: Rows, linear: Linear, *, is_gated: bool = False) -> thin_matmul.Tiling | None:
    return thin_matmul.tiling_for(len(x.values), linear, is_gated=is_gated)
