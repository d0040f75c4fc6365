"""The stretches of a layer that a device may fuse, and their plain PyTorch forms."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from batchscope.engine.models import fp8
from batchscope.engine.models.config import ModelConfig, Routing

Input = Any  # of a matmul, as the same kernels gave it. It may be unfinished, so use it once, and next


@dataclass(slots=True)
class Linear:
    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None  # of a weight in fp8

    def __call__(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return functional.linear(x, self.weight, self.bias)
        # This emulates an fp8 matmul's result, not its speed.
        out = functional.linear(fp8.round_rows(x), fp8.widen(self.weight, self.scale))
        return (out if self.bias is None else out + self.bias).to(x.dtype)

    @property
    def has_blocks(self) -> bool:
        """Its scales change along the inputs, so they cannot be applied to the finished sums."""
        return self.scale is not None and self.scale.shape[-1] > 1

    def of_expert(self, expert: int) -> "Linear":
        return Linear(self.weight[expert], None, None if self.scale is None else self.scale[expert])


@dataclass(slots=True)
class Experts:
    """Their Linears have one more axis, the first, which is the expert's."""

    routing: Routing
    router: Tensor
    gate_up: Linear
    down: Linear


class Attention(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store this step's keys and values, then attend. All are [tokens, heads, head size]."""


class Reach(NamedTuple):
    """How one layer attends."""

    scale: float | None = None  # of its scores; None is one over the root of the head size
    window: int = 0  # the tokens that one sees, itself included; 0 is all before it

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """By their positions."""
        return (keys <= queries) & (keys > queries - self.window) if self.window else keys <= queries


@dataclass(slots=True)
class Rotation:
    positions: Tensor
    cos_sin: Tensor | None  # None where the model has no RoPE, or applies its own

    def apply(self, heads: Tensor) -> Tensor:
        """The result may be wider than their type."""
        if self.cos_sin is None:
            return heads
        cos, sin = self.cos_sin.index_select(0, self.positions)[:, None].chunk(2, dim=-1)
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Model(Protocol):
    """What an executor runs."""

    kv_scales: list[tuple[float, float]] | None  # of each layer's keys and values, in fp8

    @property
    def reaches(self) -> list[Reach]: ...

    @property
    def hidden_row(self) -> Tensor:
        """Like one row of what `forward` gives."""

    @property
    def is_compiled(self) -> bool:
        """So its first step of a kind is slow, and cannot be captured in a CUDA graph."""

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Any, wanted: Tensor | None) -> Tensor:
        """The final hidden state of the wanted rows, or of all."""

    def logits(self, hidden: Tensor) -> Tensor: ...


class Kernels(Protocol):
    def norm(self, residual: Tensor, weight: Tensor) -> Input: ...

    def attend(
        self,
        x: Input,
        qkv: Linear,
        rotation: Rotation,
        attention: Any,
        layer: int,
        head_norms: Tensor | None = None,
    ) -> Tensor:
        """Project, apply RoPE and attend. Gives [tokens, heads x head size].

        `head_norms` has the weights of the queries' norm and of the keys'.
        """

    def add_and_norm(self, x: Input, linear: Linear, residual: Tensor, weight: Tensor) -> Input:
        """Add `linear(x)` to `residual` in place, and normalize the sum."""

    def gated(self, x: Input, gate_up: Linear) -> Input: ...

    def mix_and_norm(
        self, x: Input, experts: Experts, attention: Any, residual: Tensor, weight: Tensor
    ) -> Input:
        """As `add_and_norm`, with what each row's experts make of it."""

    def finished(self, x: Input) -> Tensor: ...

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor: ...


class TorchKernels:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config

    def norm(self, residual: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(residual, weight.shape, weight, self._config.rms_norm_eps)

    def attend(
        self,
        x: Tensor,
        qkv: Linear,
        rotation: Rotation,
        attention: Attention,
        layer: int,
        head_norms: Tensor | None = None,
    ) -> Tensor:
        config = self._config
        heads = qkv(x).view(len(x), -1, config.head_size)
        rotated = heads[:, : config.num_heads + config.num_kv_heads]
        if head_norms is not None:
            for some, weight in zip(rotated.tensor_split([config.num_heads], dim=1), head_norms, strict=True):
                some.copy_(self.norm(some, weight))
        rotated.copy_(rotation.apply(rotated))
        q, k, v = heads.split_with_sizes([config.num_heads, config.num_kv_heads, config.num_kv_heads], dim=1)
        return attention(layer, q, k, v).flatten(1)

    def add_and_norm(self, x: Tensor, linear: Linear, residual: Tensor, weight: Tensor) -> Tensor:
        residual += linear(x)
        return self.norm(residual, weight)

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        gate, up = gate_up(x).chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def mix_and_norm(
        self, x: Tensor, experts: Experts, attention: Any, residual: Tensor, weight: Tensor
    ) -> Tensor:
        """It asks the device which experts were chosen, so no CUDA graph can hold it."""
        routing = experts.routing
        shares, chosen = functional.linear(x, experts.router).float().softmax(dim=-1).topk(routing.active)
        if routing.renormalizes:
            shares /= shares.sum(dim=-1, keepdim=True)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in set(chosen.flatten().tolist()):
            rows, ranks = torch.where(chosen == expert)
            out = experts.down.of_expert(expert)(self.gated(x[rows], experts.gate_up.of_expert(expert)))
            total[rows] += out * shares[rows, ranks, None]
        residual += total
        return self.norm(residual, weight)

    def finished(self, x: Tensor) -> Tensor:
        return x

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        return functional.linear(hidden, head)
