"""A Llama-family model's shape, read from config.json without torch or transformers."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from batchscope.errors import InputError
from batchscope.perf.shape import Attention, ModelShape
from batchscope.records.settings import Positive

_Scale = Annotated[float, msgspec.Meta(gt=0, le=1e15)]  # so not NaN either
_OTHER_COSTS = (
    (("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), "a mixture of experts"),
    (("kv_lora_rank",), "latent attention"),
    (
        ("mamba_d_state", "ssm_state_size", "state_size", "linear_num_key_heads"),
        "state-space or recurrent layers",
    ),
    (("is_encoder_decoder",), "an encoder"),
)


class Rope(msgspec.Struct, frozen=True):
    rope_theta: _Scale = 10_000.0
    rope_type: str = "default"
    factor: _Scale = 1.0
    low_freq_factor: _Scale = 1.0
    high_freq_factor: _Scale = 4.0
    original_max_position_embeddings: Positive = 8192


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    num_layers: Positive
    hidden_size: Positive
    mlp_size: Positive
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
        )

    def shape(self, name: str) -> ModelShape:
        layers, hidden = self.num_layers, self.hidden_size
        return ModelShape(
            name=name,
            hidden_size=hidden,
            vocab_size=self.vocab_size,
            max_seq_len=self.max_seq_len,
            attention=(Attention.grouped(layers, hidden, self.num_heads, self.num_kv_heads, self.head_size),),
            mlp_weights=3 * layers * hidden * self.mlp_size,
            tied_embeddings=self.tied_embeddings,
        )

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
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1e-6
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
        raise InputError(
            f"{name} has model_type {data.get('model_type')!r}; the native backend serves 'llama'."
        )
    raw = _read_sizes(data, name)
    try:
        given = raw.rope_scaling or raw.rope_parameters or {}
        rope = msgspec.convert(
            {"rope_theta": raw.rope_theta, "rope_type": given.get("type", "default"), **given}, Rope
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"The config.json of {name} is not usable: {error}.") from error
    if rope.rope_type not in ("default", "linear", "llama3"):
        raise InputError(
            f"{name} uses {rope.rope_type!r} RoPE scaling; the native backend has linear and llama3."
        )
    if raw.num_attention_heads % (raw.num_key_value_heads or 1):
        raise InputError(f"The config.json of {name} is not usable: its KV heads do not divide its heads.")
    if raw.hidden_act != "silu":
        raise InputError(f"{name} uses the activation {raw.hidden_act!r}; the native backend has 'silu'.")
    return _config_of(raw, rope)


def other_design(data: dict[str, Any]) -> str | None:
    """What sets it apart from a dense decoder."""
    return next((design for keys, design in _OTHER_COSTS if any(data.get(key) for key in keys)), None)


def llama_json(config: ModelConfig) -> dict[str, Any]:
    """The config.json that `parse_config` would read as this."""
    renamed = {
        "num_layers": "num_hidden_layers",
        "mlp_size": "intermediate_size",
        "num_heads": "num_attention_heads",
    }
    renamed |= {"num_kv_heads": "num_key_value_heads", "head_size": "head_dim", "rope": "rope_parameters"}
    renamed |= {"max_seq_len": "max_position_embeddings", "tied_embeddings": "tie_word_embeddings"}
    return {"model_type": "llama"} | {
        renamed.get(key, key): x for key, x in msgspec.to_builtins(config).items()
    }


def _read_sizes(data: dict[str, Any], name: str) -> _ConfigJson:
    if data.get("quantization_config"):
        raise InputError(f"{name} is quantized. Give the 16-bit or 32-bit model; --quant fp8 quantizes it.")
    try:
        raw = msgspec.convert(data, _ConfigJson)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"The config.json of {name} is not usable: {error}.") from error
    if not raw.head_dim and raw.hidden_size < raw.num_attention_heads:
        raise InputError(f"The config.json of {name} is not usable: its heads have no size.")
    return raw


def _config_of(raw: _ConfigJson, rope: Rope) -> ModelConfig:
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
