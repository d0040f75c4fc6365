"""The operations that a device may fuse, and their plain PyTorch forms."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional


class Attention(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store this step's keys and values, then attend. All are [tokens, heads, head size]."""


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Give the normalized sum and the sum. Both arguments may be overwritten."""

    def rotate_(self, q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        """Apply RoPE in place, pairing each half of a head with the other."""

    def silu_and_mul(self, gate_up: Tensor) -> Tensor: ...


class TorchKernels:
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        residual += x
        return self.rms_norm(residual, weight, eps), residual

    def rotate_(self, q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
        for heads in (q, k):
            first, second = heads.chunk(2, dim=-1)
            heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)
