"""What the graph's operators run, in plain PyTorch. Every tensor has a row for each token."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from batchscope.engine.models.config import ModelConfig
from batchscope.engine.models.kernels import Linear, Rotation, TorchKernels
from batchscope.records.choices import RmsNorm


class GraphKernels:
    rmsnorm = RmsNorm.TORCH

    def __init__(self, config: ModelConfig) -> None:
        self._plain = TorchKernels(config)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def add_and_norm(
        self, x: Tensor, linear: Linear | None, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        residual += linear(x) if linear else x
        return self.norm(residual, weight, eps)

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        return self._plain.gated(x, gate_up)

    def project_and_attend(
        self, x: Tensor, qkv: Linear, rotation: Rotation, attention: Any, layer: int
    ) -> Tensor:
        return self._plain.attend(x, qkv, rotation, attention, layer)

    def attend(self, heads: list[Tensor], rotation: Rotation, attention: Any, layer: int) -> Tensor:
        q, k, v = heads
        out: Tensor = attention(layer, rotation.apply(q).to(q.dtype), rotation.apply(k).to(k.dtype), v)
        return out
