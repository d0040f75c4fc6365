"""A layer's stretches as cuBLAS calls and our fused kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from batchscope.engine.executors.cuda_attention import CudaAttention
from batchscope.engine.kernels import activation, expert_matmul, gated_matmul, norm, thin_matmul
from batchscope.engine.kernels.rope import HeadNorms
from batchscope.engine.kernels.routing import choose_experts
from batchscope.engine.kernels.rows import Product, Rows
from batchscope.engine.models.fp8 import FP8
from batchscope.engine.models.kernels import Experts, Linear, Rotation


class FusedKernels:
    def __init__(self, eps: float, dtype: torch.dtype, device: torch.device, *, is_fp8: bool) -> None:
        self._eps = eps
        self._dtype = dtype
        self._input_dtype = FP8 if is_fp8 else dtype
        self._one = torch.ones((), device=device)

    def norm(self, residual: Tensor, weight: Tensor) -> Rows:
        return norm.add_and_norm(residual, None, weight, self._eps, self._input_dtype)

    def attend(
        self,
        x: Rows,
        qkv: Linear,
        rotation: Rotation,
        attention: CudaAttention,
        layer: int,
        head_norms: Tensor | None = None,
    ) -> Tensor:
        norms = HeadNorms(head_norms, self._eps)
        return attention.rotate_and_attend(layer, self._multiply(x, qkv), rotation.cos_sin, norms).flatten(1)

    def add_and_norm(
        self, x: Rows | Tensor, linear: Linear, residual: Tensor, weight: Tensor, *, as_tensor: bool = False
    ) -> Rows | Tensor:
        if isinstance(x, Tensor):
            x = Rows(x) if linear.scale is None else norm.quantize_rows(x)
        addend = None
        if linear.scale is None and linear.bias is None and not _tiling(x, linear):
            residual.addmm_(x.values, linear.weight.T)  # the arithmetic hides the residual's read
        else:
            addend = self._multiply(x, linear)
        return self._added(residual, addend, weight, as_tensor=as_tensor)

    def mix_and_norm(
        self,
        x: Tensor,
        experts: Experts,
        attention: CudaAttention,
        residual: Tensor,
        weight: Tensor,
        *,
        as_tensor: bool,
    ) -> Rows | Tensor:
        slots = attention.inputs.slots  # they mark a graph's padding. Fewer rows than slots have none
        routes = choose_experts(x, experts.router, experts.routing, slots if len(slots) == len(x) else None)
        as_input = Rows if experts.down.scale is None else norm.quantize_rows
        gated = x.new_empty(routes.shares.numel(), experts.down.weight.shape[2])
        parts = x.new_empty(experts.routing.active, *x.shape)
        expert_matmul.multiply(as_input(x), experts.gate_up, routes, gated, is_gated=True)
        expert_matmul.multiply(as_input(gated), experts.down, routes, parts, is_gated=False)
        return self._added(residual, Product(parts), weight, as_tensor=as_tensor)

    def _added(
        self, residual: Tensor, addend: Product | None, weight: Tensor, *, as_tensor: bool
    ) -> Rows | Tensor:
        dtype = self._dtype if as_tensor else self._input_dtype
        out = norm.add_and_norm(residual, addend, weight, self._eps, dtype)
        return out.values if as_tensor else out

    def gated(self, x: Rows, gate_up: Linear) -> Rows:
        if gate_up.bias is None and gate_up.scale is None:
            if tiling := _tiling(x, gate_up, is_gated=True):
                return Rows(thin_matmul.stream(x.values, gate_up.weight, tiling, is_gated=True)[0])
            if gated_matmul.serves(len(x.values), gate_up.weight):
                return Rows(gated_matmul.multiply(x.values, gate_up.weight))
        return activation.silu_and_mul(self._multiply(x, gate_up), self._input_dtype)

    def _multiply(self, x: Rows, linear: Linear) -> Product:
        if linear.scale is not None:
            # The next kernel applies the rows' scales. Until then float16 would overflow.
            parts = torch._scaled_mm(
                x.values,
                linear.weight.T,
                self._one,
                linear.scale,
                out_dtype=torch.bfloat16,
                use_fast_accum=True,
            )[None]
        elif tiling := _tiling(x, linear):
            parts = thin_matmul.stream(x.values, linear.weight, tiling, is_gated=False)
        else:
            parts = functional.linear(x.values, linear.weight)[None]
        return Product(parts, x.scales, linear.bias)


def _tiling(x: Rows, linear: Linear, *, is_gated: bool = False) -> thin_matmul.Tiling | None:
    return thin_matmul.tiling_for(len(x.values), linear.weight, is_gated=is_gated)
