"""The shape of a Llama-like model, whose MLP may be a mixture of experts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from batchscope.errors import InputError
from batchscope.perf.shape import Attention, Experts, ModelShape
from batchscope.records.choices import Precision
from batchscope.records.settings import Positive

FP8_BLOCK = 128  # of inputs, or of outputs, that share a scale in a checkpoint
_Scale = Annotated[float, msgspec.Meta(gt=0, le=1e15)]  # so not NaN either


class Rope(msgspec.Struct, frozen=True):
    rope_theta: _Scale = 10_000.0
    rope_type: str = "default"
    factor: _Scale = 1.0
    low_freq_factor: _Scale = 1.0
    high_freq_factor: _Scale = 4.0
    original_max_position_embeddings: Positive = 8192


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    experts: Positive  # in each layer
    active: Positive  # for each token
    renormalizes: bool  # the chosen experts' shares add up to 1


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    num_layers: Positive
    hidden_size: Positive
    mlp_size: Positive  # of one expert, where it has them
    num_heads: Positive
    num_kv_heads: Positive
    head_size: Positive
    vocab_size: Positive
    max_seq_len: Positive
    rms_norm_eps: float
    rope: Rope = field(default_factory=Rope)
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    routing: Routing | None = None
    norms_heads: bool = False  # each query and key has an RMSNorm before RoPE
    window_tokens: Positive | None = None  # of every layer
    is_fp8: bool = False  # its layers' weights, as published
    spares_attention: bool = False  # whose weights then keep 16 bits

    @classmethod
    def like(cls, shape: ModelShape) -> "ModelConfig":
        """For the simulator: a Llama whose steps take about as much memory."""
        widest, experts = max(shape.attention, key=lambda group: group.kv_values), shape.experts
        if not widest.kv_values:
            raise InputError(f"{shape.name} has only recurrent layers, and the simulator needs a KV pool.")
        active = shape.mlp_weights + (experts.layers * experts.active * experts.weights if experts else 0)
        return cls(
            num_layers=shape.layers,
            hidden_size=shape.hidden_size,
            mlp_size=active // (3 * shape.hidden_size * shape.layers),
            num_heads=widest.heads,
            num_kv_heads=widest.kv_heads,
            head_size=widest.pair_flop // (4 * widest.heads),
            vocab_size=shape.vocab_size,
            max_seq_len=shape.max_seq_len,
            rms_norm_eps=0,
            tied_embeddings=shape.tied_embeddings,
            window_tokens=widest_window(group.window_tokens for group in shape.attention),
        )

    def shape(self, name: str) -> ModelShape:
        layers, hidden, routing = self.num_layers, self.hidden_size, self.routing
        mlp_weights, heads = 3 * hidden * self.mlp_size, (self.num_heads, self.num_kv_heads, self.head_size)
        return ModelShape(
            name=name,
            hidden_size=hidden,
            vocab_size=self.vocab_size,
            max_seq_len=self.max_seq_len,
            attention=(Attention.grouped(layers, hidden, *heads, self.window_tokens),),
            mlp_weights=layers * (hidden * routing.experts if routing else mlp_weights),
            experts=Experts(layers=layers, count=routing.experts, active=routing.active, weights=mlp_weights)
            if routing
            else None,
            tied_embeddings=self.tied_embeddings,
            precision=Precision.FP8 if self.is_fp8 else Precision.BF16,
            quantizes_attention=not self.spares_attention,
        )

    @property
    def qkv_size(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_size

    @property
    def attention_weights(self) -> int:
        return self.hidden_size * (self.qkv_size + self.num_heads * self.head_size)

    @property
    def layer_matmul_weights(self) -> int:
        """Without the router's, which are never quantized."""
        mlps = self.routing.experts if self.routing else 1
        return self.attention_weights + 3 * mlps * self.hidden_size * self.mlp_size

    @property
    def num_parameters(self) -> int:
        hidden = self.hidden_size
        layer = self.layer_matmul_weights + 2 * hidden + 2 * self.head_size * self.norms_heads
        layer += hidden * self.routing.experts if self.routing else 0
        layer += self.attention_bias * (self.qkv_size + hidden) + self.mlp_bias * (2 * self.mlp_size + hidden)
        return (
            self.num_layers * layer + (1 if self.tied_embeddings else 2) * self.vocab_size * hidden + hidden
        )

    def weights_bytes(self, bytes_per_value: int, *, is_fp8: bool) -> int:
        """In fp8 the embedding, the head, norms and biases keep their type."""
        spared = self.attention_weights if self.spares_attention and not is_fp8 else 0
        in_fp8 = self.num_layers * (self.layer_matmul_weights - spared) if is_fp8 or self.is_fp8 else 0
        return (self.num_parameters - in_fp8) * bytes_per_value + in_fp8

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_size

    def step_values(self, num_tokens: int, max_requests: int) -> int:
        """An estimate of the activations and logits alive at a step's peak."""
        mlp = self.routing.active * (self.mlp_size + self.hidden_size) if self.routing else 3 * self.mlp_size
        per_token = mlp + self.qkv_size + 3 * self.hidden_size
        return num_tokens * per_token + min(num_tokens, max_requests) * self.vocab_size


def widest_window(windows: Iterable[int | None]) -> int | None:
    """All layers share a block, so it is needed until the last of them has passed it."""
    sizes = [each or 0 for each in windows]
    return max(sizes) if all(sizes) else None
