"""The Llama forward pass over a flat run of tokens. Paging and batching live behind `Attention`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from batchscope.engine.models.config import ModelConfig
from batchscope.engine.models.kernels import Attention, Kernels


@dataclass(slots=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


@dataclass(slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(slots=True)
class Llama:
    config: ModelConfig
    kernels: Kernels
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Tensor
    cos_sin: Tensor

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """The final hidden state of every token."""
        config, kernels, eps = self.config, self.kernels, self.config.rms_norm_eps
        heads = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        # Each residual add is fused with the norm that follows it, which belongs to the next layer.
        next_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.final_norm]
        residual = functional.embedding(token_ids, self.embedding)
        x = kernels.rms_norm(residual, self.layers[0].attention_norm, eps)
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            q, k, v = layer.qkv(x).view(-1, sum(heads), config.head_size).split_with_sizes(heads, dim=1)
            kernels.rotate_(q, k, positions, self.cos_sin)
            x = layer.attention_out(attention(index, q, k, v).flatten(1))
            x, residual = kernels.add_rms_norm(x, residual, layer.mlp_norm, eps)
            x = layer.down(kernels.silu_and_mul(layer.gate_up(x)))
            x, residual = kernels.add_rms_norm(x, residual, next_norm, eps)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.head)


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
