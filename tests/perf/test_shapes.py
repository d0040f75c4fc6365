"""Shapes from config.json, against transformers' own models and the sizes that makers state."""

import json

import pytest

from batchscope.errors import InputError
from batchscope.perf import models
from batchscope.perf.cards import find_card
from batchscope.perf.config_json import MODEL_TYPES, parse_shape
from batchscope.perf.deployment import GIB, Deployment
from batchscope.perf.models import find_shape, nearest_name, shipped_shape
from batchscope.perf.roofline import narrow_tflop_per_s
from batchscope.records.choices import Precision

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
# What transformers' defaults lack, or hold as no published model does.
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "ministral": {"head_dim": 128},
}


def on_h100(name, **changes):
    shape = find_shape(name)
    return Deployment(shape=shape, card=find_card("h100"), **{"precision": shape.precision} | changes)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_design_has_the_weights_that_transformers_gives_it(model_type):
    import torch
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(model_type, num_hidden_layers=12, **CHANGES.get(model_type, {}))
    with torch.device("meta"):
        built = sum(each.numel() for each in AutoModel.from_config(config).parameters())
    shape = parse_shape(config.to_dict(), model_type)
    without_head = shape.parameters - (not shape.tied_embeddings) * shape.head_weights
    assert without_head == pytest.approx(built, rel=0.002)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-3.2-1b", 1.24),
        ("Llama-3.3-70B", 70.6),
        ("mixtral-8x7b-v0.1", 46.7),
        ("Qwen3-235B-A22B", 235),
        ("Qwen3-Next-80B-A3B", 80),
        ("gemma-3-27b", 27.0),
        ("gpt-oss-120b", 117),
        ("DeepSeek-R1", 671),
    ],
)
def test_shipped_shapes_have_their_makers_sizes(name, billions):
    assert shipped_shape(name).parameters == pytest.approx(billions * 1e9, rel=0.006)


def test_a_window_bounds_the_cache():
    """Of Gemma 3's 62 layers, 10 see the whole context, at 8 KiB a token each."""
    gemma = on_h100("gemma-3-27b")
    assert gemma.cache_bytes(500) == 62 * 500 * 8192
    assert gemma.cache_bytes(8192) == (10 * 8192 + 52 * 1024) * 8192


def test_a_latent_cache_is_on_every_gpu_unless_requests_are_shared_out():
    sizes = [on_h100("DeepSeek-R1", tp=8, dp_attention=each).cache_bytes(1) for each in (False, True)]
    assert sizes == [61 * 576 * 2, 61 * 576 * 2 / 8]


def test_gpus_beyond_the_kv_heads_hold_copies():
    assert [on_h100("Qwen3-30B-A3B", tp=tp).cache_bytes(1) for tp in (1, 4, 8)] == [98_304, 24_576, 24_576]


def test_recurrent_layers_have_a_state_and_no_cache():
    hybrid = on_h100("Qwen3-Next-80B-A3B")
    assert hybrid.cache_bytes(0) == 36 * 32 * 128 * 128 * 4
    assert hybrid.cache_bytes(1000) - hybrid.cache_bytes(0) == 1000 * 12 * 2 * 2 * 256 * 2


@pytest.mark.parametrize(
    ("name", "precision", "gib"),
    [("llama-3.1-8b", "bf16", 15.0), ("Qwen3-30B-A3B", "bf16", 56.88), ("gpt-oss-120b", "mxfp4", 60.8)],
)
def test_weights_take_what_servers_log_and_checkpoints_hold(name, precision, gib):
    assert on_h100(name, precision=Precision(precision)).weights_bytes / GIB == pytest.approx(gib, rel=0.005)


def grouped(kind, bits, size):
    weights = {"type": kind, "num_bits": bits, "group_size": size}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "fbgemm_fp8"}, "fp8"),
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        (grouped("float", 8, None), "fp8"),
        (grouped("int", 4, 128), "int4"),
        (grouped("float", 4, 16), "nvfp4"),
        (grouped("float", 4, 32), "mxfp4"),
    ],
)
def test_a_checkpoints_precision_is_read(config, precision):
    assert parse_shape(LLAMA | {"quantization_config": config}, "m").precision == precision


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2', whose cost is not modelled"),
        ({"model_type": "deepseek_v32", "index_topk": 2048}, "sparse attention"),
        ({"is_encoder_decoder": True}, "an encoder"),
        ({"layer_types": ["conv"] * 32}, "'conv' layers"),
        ({"layer_types": ["full_attention"]}, "32 layers and 1 layer_types"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "quantized with 'int3'"),
        ({"quantization_config": grouped("int", 8, None)}, "quantized with 'int8'"),
        ({"quantization": {"bits": 4}}, "MLX"),
        (
            {"quantization_config": grouped("float", 8, None) | {"sparsity_config": {"format": "2:4"}}},
            "sparsity",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "only those that generate text"),
        ({"num_experts": 8}, "num_experts_per_tok"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        parse_shape(LLAMA | change, "m")


@pytest.mark.parametrize(
    ("spared", "is_quantized"),
    [
        ({"ignore": ["re:.*self_attn.*"]}, False),
        ({"exclude_modules": [f"model.layers.{n}.self_attn*" for n in range(32)]}, False),
        ({"ignore": ["model.layers.0.self_attn.q_proj", "lm_head"]}, True),
        ({"ignore": ["vision_tower.encoder.self_attn", "re:.*self_attn.q_norm"]}, True),
        ({"modules_in_block_to_quantize": [["self_attn.k_proj"]]}, True),
    ],
)
def test_attention_stays_wide_only_if_most_of_it_is_spared(spared, is_quantized):
    shape = parse_shape(LLAMA | {"quantization_config": {"quant_method": "fp8"} | spared}, "m")
    assert shape.quantizes_attention == is_quantized


def test_a_checkpoint_of_weights_alone_has_no_narrow_matmuls():
    shape = parse_shape(LLAMA | {"quantization_config": grouped("float", 8, None)}, "m")
    assert (
        narrow_tflop_per_s(Deployment(shape=shape, card=find_card("h100"), precision=shape.precision)) is None
    )


def test_modelopts_own_file_gives_the_precision(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert find_shape(str(tmp_path)).precision is Precision.NVFP4


@pytest.mark.parametrize(
    ("typed", "served"),
    [
        ("llama-3.3-70b", "meta-llama/Llama-3.3-70B-Instruct"),
        ("Qwen3-8B-Base", "Qwen/Qwen3-8B-Base"),
        ("Qwen3-32B-AWQ", "Qwen/Qwen3-32B-AWQ"),
        ("DeepSeek-R1-0528", "deepseek-ai/DeepSeek-R1-0528"),
        ("RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic", "RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic"),
    ],
)
def test_a_shipped_shape_keeps_the_checkpoint_that_was_typed(typed, served):
    assert shipped_shape(typed).name == served


def test_another_name_is_not_taken_for_a_shipped_one(monkeypatch, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 20}))
    with pytest.raises(InputError, match="Cannot read"):
        find_shape(str(tmp_path / "Qwen3-8B"))
    monkeypatch.setattr(models, "find_config", lambda *_: path)
    pruned = find_shape("acme/Llama-3.1-8B-pruned-FP8")
    assert (pruned.layers, pruned.precision) == (20, Precision.FP8)
    assert find_shape("Qwen3-30B-A3B-Thinking-2507").max_seq_len == 262_144


@pytest.mark.parametrize(
    ("logged", "name"),
    [
        ("/srv/secret-project/Qwen3-32B-AWQ/", "qwen3-32b-awq"),
        ("acme/support-llama-70b-sft", "llama-3.3-70b"),
        ("llama3.1:8b", "llama-3.1-8b"),
        ("qwen3-30b-a3b-ours", "qwen3-30b-a3b"),
        ("llama-13b", None),
        ("prod-model", None),
    ],
)
def test_a_logged_name_gives_only_a_shipped_one(logged, name):
    assert nearest_name(logged) == name
