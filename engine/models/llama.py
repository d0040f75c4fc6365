"""A Llama-like forward pass over a flat run of tokens. Paging and batching live behind `Attention`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from batchscope.engine.models.config import ModelConfig
from batchscope.engine.models.kernels import Attention, Experts, Kernels, Linear, Reach, Rotation


@dataclass(slots=True)
class Mlp:
    gate_up: Linear
    down: Linear


@dataclass(slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: Tensor | None
    attention_out: Linear
    mlp_norm: Tensor
    mlp: Mlp | Experts


@dataclass(slots=True)
class Llama:
    config: ModelConfig
    kernels: Kernels
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Tensor
    cos_sin: Tensor
    kv_scales: list[tuple[float, float]] | None
    is_compiled = False

    @property
    def reaches(self) -> list[Reach]:
        return [Reach(window=self.config.window_tokens or 0)] * len(self.layers)

    @property
    def hidden_row(self) -> Tensor:
        return self.final_norm

    def forward(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, wanted: Tensor | None
    ) -> Tensor:
        kernels, rotation = self.kernels, Rotation(positions, self.cos_sin)
        # Each residual add is fused with the norm that follows it, which belongs to the next layer.
        next_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.final_norm]
        residual = functional.embedding(token_ids, self.embedding)
        x = kernels.norm(residual, self.layers[0].attention_norm)
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            x = kernels.attend(x, layer.qkv, rotation, attention, index, layer.head_norms)
            if layer is self.layers[-1] and wanted is not None:  # from here on nothing reads the other rows
                x, residual = x.index_select(0, wanted), residual.index_select(0, wanted)
                if not len(wanted):
                    return residual
            x = kernels.add_and_norm(x, layer.attention_out, residual, layer.mlp_norm)
            if isinstance(mlp := layer.mlp, Experts):
                x = kernels.mix_and_norm(x, mlp, attention, residual, next_norm)
            else:
                x = kernels.add_and_norm(kernels.gated(x, mlp.gate_up), mlp.down, residual, next_norm)
        return kernels.finished(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self.head)


def rope_table(config: ModelConfig, device: torch.device) -> Tensor:
    """Cosines then sines for every position, in float32."""
    rope = config.rope
    frequency = 1.0 / rope.rope_theta ** (torch.arange(0, config.head_size, 2).float() / config.head_size)
    if rope.rope_type == "linear":
        frequency = frequency / rope.factor
    elif rope.rope_type == "llama3":
        # Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
        turns = rope.original_max_position_embeddings * frequency / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequency = (1 - kept) * frequency / rope.factor + kept * frequency
    angles = torch.outer(torch.arange(config.max_seq_len, device=device).float(), frequency.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
