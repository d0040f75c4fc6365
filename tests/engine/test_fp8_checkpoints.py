"""Checkpoints that are published in fp8, against transformers with the weights that they stand for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchscope.engine.build import LoadedModel
from batchscope.engine.executors.cpu import load_model
from batchscope.engine.models import fp8
from batchscope.engine.models.checkpoint import LARGE_MODEL, find_source
from batchscope.engine.models.config_json import parse_config
from batchscope.engine.simulator.device import device_for
from batchscope.errors import InputError
from batchscope.records.choices import Device, Quant
from batchscope.records.settings import EngineSettings
from tests.support.fp8_checkpoints import RECIPES, publish_in_fp8
from tests.support.models import (
    decode_greedily,
    find_checkpoint,
    random_prompts,
    save_random_model,
    worst_error,
)

# Blocks of 128 divide none of these widths.
SHAPES = {
    "llama": {"intermediate_size": 288},
    "mixtral": {"intermediate_size": 160, "num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": {"moe_intermediate_size": 160, "num_experts": 3, "num_experts_per_tok": 2},
}


def published(folder, recipe, kind="llama"):
    save_random_model(folder, kind, hidden_size=192, **SHAPES[kind])
    return publish_in_fp8(folder, RECIPES[recipe])


def load(folder):
    settings = EngineSettings(device=Device.CPU, model=str(folder), max_kv_tokens=256)
    return LoadedModel(settings, print).build(settings).executor, settings


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [*(("llama", name) for name in RECIPES), ("mixtral", "matrix"), ("qwen3_moe", "blocks")],
)
def test_logits_on_a_cpu(tmp_path, kind, recipe):
    reference = published(tmp_path, recipe, kind)
    tokens, logits, _ = decode_greedily(*load(tmp_path), random_prompts([3, 40]), [6, 6])
    assert worst_error(reference, tokens, logits) < 1e-3


@pytest.mark.parametrize("quant", Quant)
@pytest.mark.parametrize("recipe", ["matrix", "blocks", "compressed outputs", "fbgemm"])
def test_weights_that_stay_in_fp8_are_not_rounded_again(tmp_path, recipe, quant):
    theirs = published(tmp_path, recipe).model.layers[1].mlp
    ours = load_model(find_checkpoint(str(tmp_path)), EngineSettings(quant=quant)).layers[1]
    joined = torch.cat([theirs.gate_proj.weight, theirs.up_proj.weight])
    assert torch.equal(fp8.widen(ours.mlp.gate_up.weight, ours.mlp.gate_up.scale), joined)
    assert (ours.qkv.weight.dtype == fp8.FP8) == (recipe != "fbgemm" or quant is Quant.FP8)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "quantized with 'int4'"),
        ({"quant_algo": "NVFP4"}, "quantized with 'nvfp4'"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "fp8 blocks of 1 by 32"),
        ({"quant_method": "fp8", "weight_block_size": "large"}, "not usable"),
    ],
)
def test_other_quantizations_are_refused_before_any_weight_is_read(tmp_path, config, message):
    save_random_model(tmp_path, "qwen3_moe", **SHAPES["qwen3_moe"])
    for weights in tmp_path.glob("*.safetensors"):
        weights.unlink()
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (None, "lack .*down_proj.weight_scale or"),
        (torch.ones(7, 7), "scales of .*down_proj"),
        (torch.tensor(torch.nan), "scales of .*down_proj"),
    ],
)
def test_a_missing_or_strange_scale_is_named(tmp_path, scale, message):
    published(tmp_path, "matrix")
    path, name = tmp_path / "model.safetensors", "model.layers.0.mlp.down_proj.weight_scale"
    tensors = {key: value.clone() for key, value in load_file(path).items() if key != name}
    save_file(tensors if scale is None else tensors | {name: scale}, path)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(("recipe", "gib"), [("blocks", 8.46), ("fbgemm", 9.71), ("weights alone", 14.96)])
def test_the_memory_that_the_weights_will_take(recipe, gib):
    config = parse_config(find_source(LARGE_MODEL).data | {"quantization_config": RECIPES[recipe].config}, "")
    assert config.weights_bytes(2, is_fp8=False) / 2**30 == pytest.approx(gib, abs=0.01)


def test_a_simulated_one_has_the_ceiling_of_fp8(tmp_path):
    config = find_source(LARGE_MODEL).data | {"quantization_config": RECIPES["blocks"].config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    published, quantized = (
        device_for(EngineSettings(**each)) for each in ({"model": str(tmp_path)}, {"quant": Quant.FP8})
    )
    assert (published.ceilings, published.quant) == (quantized.ceilings, Quant.NONE)
