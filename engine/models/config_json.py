"""Read a config.json for the native backend, without torch or transformers."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from batchscope.engine.models.config import FP8_BLOCK, ModelConfig, Rope, Routing
from batchscope.errors import InputError
from batchscope.perf.quantization import Quantization
from batchscope.records.choices import Precision
from batchscope.records.settings import Positive

# Each model_type, with those of transformers' defaults that are its own.
_TYPES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mixtral": {
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
    },
    "qwen3_moe": {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096},
}
WITH_EXPERTS = ("mixtral", "qwen3_moe")
_OTHER_COSTS = (
    (("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), "a mixture of experts"),
    (("kv_lora_rank",), "latent attention"),
    (
        ("mamba_d_state", "ssm_state_size", "state_size", "linear_num_key_heads"),
        "state-space or recurrent layers",
    ),
    (("is_encoder_decoder",), "an encoder"),
)


class _ConfigJson(msgspec.Struct, kw_only=True):
    """The keys that we use."""

    model_type: str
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
    sliding_window: Positive | None = None
    use_sliding_window: bool = False
    num_experts: Positive | None = None
    num_local_experts: Positive | None = None
    num_experts_per_tok: Positive | None = None
    moe_intermediate_size: Positive | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[int] | None = None


def parse_config(data: dict[str, Any], name: str) -> ModelConfig:
    """Refuse by name whatever the forward pass would get wrong."""
    if (kind := str(data.get("model_type"))) not in _TYPES:
        raise InputError(f"{name} has model_type {kind!r}; the native backend serves {', '.join(_TYPES)}.")
    try:
        raw = msgspec.convert(_TYPES[kind] | data, _ConfigJson)
        config = _config_of(raw)
    except ValueError as error:
        raise InputError(f"The config.json of {name} is not usable: {error}.") from error
    if config.rope.rope_type not in ("default", "linear", "llama3"):
        raise InputError(
            f"{name} uses {config.rope.rope_type!r} RoPE scaling; the native backend has linear and llama3."
        )
    if raw.hidden_act != "silu":
        raise InputError(f"{name} uses the activation {raw.hidden_act!r}; the native backend has 'silu'.")
    if config.routing and (raw.mlp_only_layers or raw.decoder_sparse_step > 1):
        raise InputError(f"{name} has experts in only some layers; the native backend needs them in all.")
    return _as_quantized(config, given, name) if (given := data.get("quantization_config")) else config


def _as_quantized(config: ModelConfig, data: object, name: str) -> ModelConfig:
    """Weights that were made for 16-bit inputs are widened, since our fp8 matmuls round their inputs."""
    quantization = Quantization.of(data, name)
    if quantization.method != Precision.FP8:
        raise InputError(
            f"{name} is quantized with {quantization.method[:40]!r}; the engine reads fp8, and 16 or 32 bits."
        )
    if others := quantization.blocks - {(FP8_BLOCK, FP8_BLOCK)}:
        sizes = " by ".join(map(str, others.pop()[:2]))
        raise InputError(f"{name} has fp8 blocks of {sizes}; the engine reads {FP8_BLOCK} by {FP8_BLOCK}.")
    spares = quantization.spares_attention(config.num_layers)
    return replace(config, is_fp8=quantization.quantizes_activations, spares_attention=spares)


def other_design(data: dict[str, Any]) -> str | None:
    """What sets it apart from a dense decoder."""
    return next((design for keys, design in _OTHER_COSTS if any(data.get(key) for key in keys)), None)


def _config_of(raw: _ConfigJson) -> ModelConfig:
    if not raw.head_dim and raw.hidden_size < raw.num_attention_heads:
        raise ValueError("its heads have no size")
    if raw.num_attention_heads % (raw.num_key_value_heads or 1):
        raise ValueError("its KV heads do not divide its heads")
    given = raw.rope_scaling or raw.rope_parameters or {}
    rope = {"rope_theta": raw.rope_theta, "rope_type": given.get("type", "default"), **given}
    is_qwen, is_mixtral = raw.model_type == "qwen3_moe", raw.model_type == "mixtral"
    has_experts = raw.model_type in WITH_EXPERTS
    if is_qwen and not raw.moe_intermediate_size:
        raise ValueError("it has no moe_intermediate_size")
    return ModelConfig(
        num_layers=raw.num_hidden_layers,
        hidden_size=raw.hidden_size,
        mlp_size=(is_qwen and raw.moe_intermediate_size) or raw.intermediate_size,
        num_heads=raw.num_attention_heads,
        num_kv_heads=raw.num_key_value_heads or raw.num_attention_heads,
        head_size=raw.head_dim or raw.hidden_size // raw.num_attention_heads,
        vocab_size=raw.vocab_size,
        max_seq_len=raw.max_position_embeddings,
        rms_norm_eps=raw.rms_norm_eps,
        rope=msgspec.convert(rope, Rope),
        tied_embeddings=raw.tie_word_embeddings,
        attention_bias=raw.attention_bias and not is_mixtral,
        mlp_bias=raw.mlp_bias and not has_experts,
        routing=_routing(raw, renormalizes=is_mixtral or raw.norm_topk_prob) if has_experts else None,
        norms_heads=is_qwen,
        window_tokens=raw.sliding_window if is_mixtral or (is_qwen and raw.use_sliding_window) else None,
    )


def _routing(raw: _ConfigJson, *, renormalizes: bool) -> Routing:
    experts, active = raw.num_experts or raw.num_local_experts, raw.num_experts_per_tok
    if not (experts and active and active <= experts):
        raise ValueError("it needs a number of experts, and a num_experts_per_tok of at most that")
    return Routing(experts=experts, active=active, renormalizes=renormalizes)
