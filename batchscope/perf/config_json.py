"""A model's shape from its config.json. A design that is not known here is refused, not approximated."""

import json
import re
from collections import Counter
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from batchscope.errors import InputError
from batchscope.perf.quantization import quantized
from batchscope.perf.shape import Attention, Experts, ModelShape

_Size = Annotated[int, Meta(ge=1, le=10**9)]
_Count = Annotated[int, Meta(ge=0, le=10**9)]
_FULL, _SLIDING, _CHUNKED, _LINEAR = (
    f"{kind}_attention" for kind in ("full", "sliding", "chunked", "linear")
)

# A test holds each of these against transformers' own model.
_MODEL_TYPES = """
cohere cohere2 deepseek_v2 deepseek_v3 exaone4 gemma gemma2 gemma3_text gemma4_text glm glm4 glm4_moe
glm4_moe_lite gpt_oss granite granitemoe granitemoehybrid llama llama4_text minimax_m2 ministral ministral3
mistral mixtral olmo2 olmo3 olmoe phi3 phimoe qwen2 qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3
qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text seed_oss smollm3
"""
MODEL_TYPES = _MODEL_TYPES.split()
_SAME_TYPE = {"kimi_k2": "deepseek_v3", "qwen2_vl": "qwen2_vl_text", "qwen2_5_vl": "qwen2_5_vl_text"}
_NOT_MODELLED = {
    "is_encoder_decoder": "an encoder",
    "index_topk": "sparse attention",
    "num_kv_shared_layers": "layers that share a KV cache",
    "hidden_size_per_layer_input": "embeddings for each layer",
    "cross_attention_layers": "cross-attention",
    "quantization": "weights quantized for MLX",
}
_SPELLINGS = {
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "top_k_experts": "num_experts_per_tok",
    "shared_intermediate_size": "shared_expert_intermediate_size",
}
# Of so many layers, the last has full attention, where `layer_types` does not list them.
_FULL_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "gemma4_text": 6, "cohere2": 4, "olmo3": 4}
_FULL_EVERY |= dict.fromkeys(("exaone4", "llama4_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), 4)
# Published configs leave out what equals transformers' default.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **{name: {"tie_word_embeddings": True} for name in ("cohere", "cohere2", "gemma", "gemma2", "smollm3")},
    "gemma3_text": {
        "tie_word_embeddings": True,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
    },
}


class _Keys(Struct, kw_only=True):
    model_type: str
    num_hidden_layers: Annotated[int, Meta(ge=1, le=10_000)]
    hidden_size: _Size
    num_attention_heads: _Size
    vocab_size: _Size
    intermediate_size: _Count = 0
    num_key_value_heads: _Size | None = None
    head_dim: _Count = 0
    max_position_embeddings: _Size = 2048
    tie_word_embeddings: bool = False
    # Windows.
    layer_types: list[str] | None = None
    sliding_window: _Count = 0
    use_sliding_window: bool = True
    max_window_layers: _Count = 0
    sliding_window_pattern: _Size | str | None = None
    attention_chunk_size: _Count = 0
    global_head_dim: _Size | None = None
    num_global_key_value_heads: _Size | None = None
    attention_k_eq_v: bool = False
    per_layer_config: dict[str, dict[str, Any]] = {}
    # Latent attention.
    kv_lora_rank: _Count = 0
    q_lora_rank: _Count = 0
    qk_nope_head_dim: _Size = 128
    qk_rope_head_dim: _Size = 64
    v_head_dim: _Size = 128
    # Recurrent layers.
    full_attention_interval: _Size | None = None
    linear_num_key_heads: _Count = 0
    linear_num_value_heads: _Size = 32
    linear_key_head_dim: _Size = 128
    linear_value_head_dim: _Size = 128
    mamba_expand: _Size = 2
    mamba_n_heads: _Size = 128
    mamba_n_groups: _Size = 1
    mamba_d_state: _Count = 0
    # Experts.
    num_experts: _Count = 0
    num_experts_per_tok: _Count = 0
    moe_intermediate_size: _Count = 0
    n_shared_experts: _Count = 0
    shared_expert_intermediate_size: _Count = 0
    intermediate_size_mlp: _Count = 0
    first_k_dense_replace: _Count = 0
    decoder_sparse_step: _Size = 1
    interleave_moe_layer_step: _Size = 1
    mlp_only_layers: list[int] = []
    mlp_layer_types: list[str] | None = None
    enable_moe_block: bool | None = None


def parse_shape(data: dict[str, Any], name: str) -> ModelShape:
    text = data.get("text_config")
    given = {
        _SPELLINGS.get(key, key): value
        for key, value in (data | text if isinstance(text, dict) else data).items()
        if value is not None
    }
    kind = _SAME_TYPE.get(str(given.get("model_type")), str(given.get("model_type")))
    if design := next((design for key, design in _NOT_MODELLED.items() if given.get(key)), None):
        raise InputError(f"{name} has {design}, whose cost is not modelled.")
    if head := re.search(
        r"For\w{0,40}(?:Classification|QuestionAnswering|RewardModel)", str(data.get("architectures"))
    ):
        raise InputError(f"{name} is a model {head[0]}, and only those that generate text are modelled.")
    if kind not in MODEL_TYPES:
        raise InputError(
            f"{name} has model_type {given.get('model_type')!r}, whose cost is not modelled. These are: "
            f"{', '.join(MODEL_TYPES)}."
        )
    try:
        keys = msgspec.convert(_DEFAULTS.get(kind, {}) | given | {"model_type": kind}, _Keys)
        owns = {int(layer): own for layer, own in keys.per_layer_config.items()}
        kinds = Counter(
            (kind, json.dumps(owns.get(layer, {}), sort_keys=True))
            for layer, kind in enumerate(_layer_types(keys))
        )
        attention = tuple(
            _attention(_with_own(keys, own), kind, count) for (kind, own), count in kinds.items()
        )
        mlp_weights, experts = _mlps(keys)
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"The config.json of {name} is not usable: {error}.") from error
    shape = ModelShape(
        name=name,
        hidden_size=keys.hidden_size,
        vocab_size=keys.vocab_size,
        max_seq_len=keys.max_position_embeddings,
        attention=attention,
        mlp_weights=mlp_weights,
        experts=experts,
        tied_embeddings=keys.tie_word_embeddings,
        has_encoder="vision_config" in data or "audio_config" in data,
    )
    quantization = next(filter(None, map(given.get, ("quantization_config", "compression_config"))), None)
    return quantized(shape, quantization) if quantization else shape


def _with_own(keys: _Keys, own: str) -> _Keys:
    """With the sizes that some layers have of their own."""
    sizes = json.loads(own)
    if others := sizes.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError(f"layers with their own {min(others)} are not modelled")
    return msgspec.convert(msgspec.to_builtins(keys) | sizes, _Keys)


def _layer_types(keys: _Keys) -> list[str]:
    layers = keys.num_hidden_layers
    if keys.layer_types:
        if len(keys.layer_types) != layers:
            raise ValueError(f"it has {layers} layers and {len(keys.layer_types)} layer_types")
        return [{"attention": _FULL, "mamba": _LINEAR}.get(kind, kind) for kind in keys.layer_types]
    if keys.linear_num_key_heads or keys.mamba_d_state:
        other = _LINEAR
    elif keys.attention_chunk_size:
        other = _CHUNKED
    else:
        other = _SLIDING if keys.sliding_window and keys.use_sliding_window else _FULL
    pattern = keys.sliding_window_pattern
    every = (len(pattern) if isinstance(pattern, str) else pattern) or keys.full_attention_interval
    every = every or _FULL_EVERY.get(keys.model_type)
    return [
        _FULL if (every and not (layer + 1) % every) or layer < keys.max_window_layers else other
        for layer in range(layers)
    ]


def _attention(keys: _Keys, kind: str, layers: int) -> Attention:
    hidden, heads = keys.hidden_size, keys.num_attention_heads
    windows = {_FULL: None, _SLIDING: keys.sliding_window, _CHUNKED: keys.attention_chunk_size}
    if kind == _LINEAR:
        return _recurrent(keys, layers)
    if kind not in windows:
        raise ValueError(f"the cost of its {kind!r} layers is not modelled")
    if keys.kv_lora_rank:
        return _latent(keys, layers)
    size, kv_heads = keys.head_dim or hidden // heads, keys.num_key_value_heads or heads
    if not size:
        raise ValueError("its heads have no size")
    shares_keys = kind == _FULL and keys.attention_k_eq_v  # so it has no matrix for values
    if kind == _FULL:
        size = keys.global_head_dim or size
        kv_heads = (shares_keys and keys.num_global_key_value_heads) or kv_heads
    group = Attention.grouped(layers, hidden, heads, kv_heads, size, windows[kind] or None)
    output_gate = hidden * heads * size * bool(keys.linear_num_key_heads)
    return replace(group, weights=group.weights + output_gate - shares_keys * hidden * kv_heads * size)


def _latent(keys: _Keys, layers: int) -> Attention:
    """Decodes attend in the latent space, which takes fewer bytes and more arithmetic."""
    hidden, heads, rank = keys.hidden_size, keys.num_attention_heads, keys.kv_lora_rank
    key_size, cached = keys.qk_nope_head_dim + keys.qk_rope_head_dim, rank + keys.qk_rope_head_dim
    queries = keys.q_lora_rank * (hidden + heads * key_size) or hidden * heads * key_size
    expansion = rank * heads * (keys.qk_nope_head_dim + keys.v_head_dim)
    return Attention(
        layers=layers,
        weights=queries + hidden * cached + expansion + heads * keys.v_head_dim * hidden,
        heads=heads,
        kv_heads=1,
        kv_values=cached,
        pair_flop=2 * heads * (key_size + keys.v_head_dim),
        decode_pair_flop=2 * heads * (cached + rank),
        is_latent=True,
    )


def _recurrent(keys: _Keys, layers: int) -> Attention:
    """A gated delta rule, or Mamba-2."""
    if keys.linear_num_key_heads:
        heads, state_size = keys.linear_num_value_heads, keys.linear_key_head_dim
        width, groups = heads * keys.linear_value_head_dim, keys.linear_num_key_heads
    elif keys.mamba_d_state:
        heads, state_size = keys.mamba_n_heads, keys.mamba_d_state
        width, groups = keys.mamba_expand * keys.hidden_size, keys.mamba_n_groups
    else:
        raise ValueError("it does not give the sizes of its recurrent layers")
    weights = keys.hidden_size * (3 * width + 2 * groups * state_size + heads)
    return Attention(
        layers=layers, weights=weights, heads=heads, kv_heads=heads, state_values=width * state_size
    )


def _mlps(keys: _Keys) -> tuple[int, Experts | None]:
    """The weights that every token meets, and the routed experts."""
    layers, gated = keys.num_hidden_layers, 3 * keys.hidden_size
    width, shared = keys.moe_intermediate_size or keys.intermediate_size, keys.shared_expert_intermediate_size
    if not width:
        raise ValueError("it has no intermediate_size")
    if not keys.num_experts or keys.enable_moe_block is False:
        return layers * gated * (shared or keys.intermediate_size), None
    if not 0 < keys.num_experts_per_tok <= keys.num_experts:
        raise ValueError(f"num_experts_per_tok must be from 1 to its {keys.num_experts} experts")
    every = keys.decoder_sparse_step * keys.interleave_moe_layer_step
    routed = (keys.mlp_layer_types or []).count("sparse") or sum(
        not (layer + 1) % every
        for layer in set(range(keys.first_k_dense_replace, layers)) - {*keys.mlp_only_layers}
    )
    shared += keys.n_shared_experts * width
    if keys.enable_moe_block or keys.intermediate_size_mlp:  # Gemma 4 and Llama 4 have one beside the experts
        shared += keys.intermediate_size
    dense = (layers - routed) * gated * (keys.intermediate_size_mlp or keys.intermediate_size)
    experts = Experts(
        layers=routed, count=keys.num_experts, active=keys.num_experts_per_tok, weights=gated * width
    )
    return dense + routed * (
        gated * shared + keys.hidden_size * keys.num_experts
    ), experts if routed else None
