"""The graph's operators on a GPU: the native backend's fused kernels, with a choice of RMSNorm."""

import functools
from typing import Any

import torch
from torch import Tensor

from batchscope.engine.autodeploy.graph_kernels import GraphKernels
from batchscope.engine.executors.cuda_kernels import FusedKernels
from batchscope.engine.kernels import norm
from batchscope.engine.kernels.rows import Product
from batchscope.engine.models.config import ModelConfig
from batchscope.engine.models.kernels import Linear, Rotation
from batchscope.records.choices import RmsNorm


class TorchNorm(GraphKernels):
    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(config)
        self._with_eps = functools.cache(lambda eps: FusedKernels(eps, dtype, device))
        self._fused = self._with_eps(config.rms_norm_eps)

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        return self._fused.finished(self._fused.gated(x, gate_up))

    def project_and_attend(
        self, x: Tensor, qkv: Linear, rotation: Rotation, attention: Any, layer: int
    ) -> Tensor:
        return self._fused.attend(x, qkv, rotation, attention, layer)

    def attend(self, heads: list[Tensor], rotation: Rotation, attention: Any, layer: int) -> Tensor:
        joined = Product(torch.cat(heads, dim=1).flatten(1)[None])
        out: Tensor = attention.rotate_and_attend(layer, joined, rotation.cos_sin)
        return out


class TritonNorm(TorchNorm):
    rmsnorm = RmsNorm.TRITON

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.add_and_norm(x, None, weight, eps, x.dtype).values

    def add_and_norm(
        self, x: Tensor, linear: Linear | None, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        if linear is None:
            return norm.add_and_norm(residual, Product(x[None]), weight, eps, x.dtype).values
        fused = self._with_eps(eps)
        return fused.finished(fused.add_and_norm(x, linear, residual, weight))


class FlashinferNorm(TorchNorm):
    rmsnorm = RmsNorm.FLASHINFER

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        from batchscope.engine.executors.flashinfer_setup import flashinfer

        super().__init__(config, dtype, device)
        self._norms = flashinfer.norm

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out: Tensor = self._norms.rmsnorm(x, weight, eps)
        return out

    def add_and_norm(
        self, x: Tensor, linear: Linear | None, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        out = linear(x) if linear else x.clone()  # it is overwritten
        self._norms.fused_add_rmsnorm(out, residual, weight, eps)
        return out


BY_NORM = {each.rmsnorm: each for each in (TorchNorm, TritonNorm, FlashinferNorm)}
