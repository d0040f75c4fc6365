"""A Llama-family model's shape, read from config.json without torch or transformers."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from batchscope.errors import InputError
from batchscope.records.settings import Positive


class Rope(msgspec.Struct, frozen=True):
    rope_theta: float = 10_000.0
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    max_seq_len: int
    rms_norm_eps: float
    rope: Rope = field(default_factory=Rope)
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def qkv_size(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_size

    @property
    def layer_matmul_weights(self) -> int:
        return self.hidden_size * (self.qkv_size + self.num_heads * self.head_size + 3 * self.mlp_size)

    @property
    def num_parameters(self) -> int:
        hidden = self.hidden_size
        layer = self.layer_matmul_weights + 2 * hidden
        layer += self.attention_bias * (self.qkv_size + hidden) + self.mlp_bias * (2 * self.mlp_size + hidden)
        return (
            self.num_layers * layer + (1 if self.tied_embeddings else 2) * self.vocab_size * hidden + hidden
        )

    def weights_bytes(self, bytes_per_value: int, *, is_fp8: bool) -> int:
        """In fp8 the embedding, the head, norms and biases keep their type."""
        in_fp8 = self.num_layers * self.layer_matmul_weights if is_fp8 else 0
        return (self.num_parameters - in_fp8) * bytes_per_value + in_fp8

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_size

    def step_values(self, num_tokens: int, max_requests: int) -> int:
        """An estimate of the activations and logits alive at a step's peak."""
        per_token = 3 * self.mlp_size + self.qkv_size + 3 * self.hidden_size
        return num_tokens * per_token + min(num_tokens, max_requests) * self.vocab_size


class _ConfigJson(msgspec.Struct, kw_only=True):
    """The keys that we use, with transformers' defaults."""

    num_hidden_layers: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_attention_heads: Positive
    vocab_size: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positive = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None  # before transformers 5
    rope_parameters: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


def parse_config(data: dict[str, Any], name: str) -> ModelConfig:
    """Refuse by name whatever the forward pass would get wrong."""
    if data.get("model_type") != "llama":
        raise InputError(f"{name} has model_type {data.get('model_type')!r}; the engine serves 'llama'.")
    if data.get("quantization_config"):
        raise InputError(f"{name} is quantized; the engine serves 16-bit and 32-bit checkpoints.")
    try:
        raw = msgspec.convert(data, _ConfigJson)
        given = raw.rope_scaling or raw.rope_parameters or {}
        rope = msgspec.convert(
            {"rope_theta": raw.rope_theta, "rope_type": given.get("type", "default"), **given}, Rope
        )
    except msgspec.ValidationError as error:
        raise InputError(f"The config.json of {name} is not usable: {error}.") from error
    if rope.rope_type not in ("default", "linear", "llama3"):
        raise InputError(f"{name} uses {rope.rope_type!r} RoPE scaling; the engine has linear and llama3.")
    if raw.hidden_act != "silu":
        raise InputError(f"{name} uses the activation {raw.hidden_act!r}; the engine has 'silu'.")
    return ModelConfig(
        num_layers=raw.num_hidden_layers,
        hidden_size=raw.hidden_size,
        mlp_size=raw.intermediate_size,
        num_heads=raw.num_attention_heads,
        num_kv_heads=raw.num_key_value_heads or raw.num_attention_heads,
        head_size=raw.head_dim or raw.hidden_size // raw.num_attention_heads,
        vocab_size=raw.vocab_size,
        max_seq_len=raw.max_position_embeddings,
        rms_norm_eps=raw.rms_norm_eps,
        rope=rope,
        tied_embeddings=raw.tie_word_embeddings,
        attention_bias=raw.attention_bias,
        mlp_bias=raw.mlp_bias,
    )
