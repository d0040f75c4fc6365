"""Mixtures of experts on the CPU and the simulator, against transformers in float32."""

import json
from dataclasses import replace
from statistics import fmean

import pytest

from batchscope.engine.build import build_core
from batchscope.engine.executors.cpu import CpuExecutor
from batchscope.engine.models.checkpoint import PRESETS, find_source
from batchscope.engine.models.kernels import TorchKernels
from batchscope.engine.probe import Probe, Shape
from batchscope.errors import InputError
from batchscope.perf.cards import find_card
from batchscope.perf.deployment import Deployment
from batchscope.perf.limit import limit_of
from batchscope.perf.models import find_shape
from batchscope.records.bench import PeakRates
from batchscope.records.choices import Device, Policy, Quant
from batchscope.records.settings import EngineSettings
from tests.support.models import decode_greedily, random_prompts, save_random_experts, worst_error

VARIANTS = {
    "qwen": ("qwen3_moe", {"norm_topk_prob": True, "head_dim": 32}),
    "qwen, shares as they are": ("qwen3_moe", {"attention_bias": True}),
    "qwen, window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 12}),
    "mixtral": ("mixtral", {}),
    "mixtral, window": ("mixtral", {"sliding_window": 12}),
}


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, tmp_path_factory):
    kind, shape = VARIANTS[request.param]
    return save_random_experts(tmp_path_factory.mktemp("experts"), kind, **shape)


def error_of(model, **settings):
    (checkpoint, reference), settings = model, EngineSettings(**{"max_kv_tokens": 512} | settings)
    prompts = random_prompts([1, 15, 17, 40])
    executor, window = CpuExecutor(checkpoint, settings), checkpoint.config.window_tokens
    tokens, logits, plans = decode_greedily(executor, settings, prompts, [20] * 4, window)
    return worst_error(reference, tokens, logits), plans


@pytest.mark.parametrize(
    ("settings", "happened"),
    [
        ({}, lambda plan: len(plan.generation) == 4),
        ({"max_num_tokens": 16, "tokens_per_block": 4}, lambda plan: any(x.start for x in plan.context)),
        (
            {"policy": Policy.MAX_UTILIZATION, "max_kv_tokens": 64, "tokens_per_block": 8},
            lambda x: x.num_paused,
        ),
    ],
    ids=["batched", "chunked", "preempted"],
)
def test_logits(model, settings, happened):
    error, plans = error_of(model, **settings)
    assert (error < 1e-3, any(map(happened, plans))) == (True, True)
    assert model[0].config.num_parameters == model[1].num_parameters()


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_fp8_stays_near_and_is_not_exact(tmp_path, kind):
    """With every expert active, since rounding may else change which are."""
    count = {"num_local_experts" if kind == "mixtral" else "num_experts": 3}
    assert (
        0.02
        < error_of(save_random_experts(tmp_path, kind, hidden_size=256, **count), quant=Quant.FP8)[0]
        < 0.45
    )


def test_the_preset_is_the_published_shape():
    config, published = PRESETS["qwen3-30b-a3b"], find_shape("Qwen/Qwen3-30B-A3B")
    assert config.shape("") == replace(published, name="")
    assert config.num_parameters == 30_532_122_624
    core, _ = build_core(EngineSettings(device=Device.SIM, model="qwen3-30b-a3b"), None, print)
    assert core.info.memory.weights_bytes == pytest.approx(2 * config.num_parameters, rel=1e-3)


def test_a_large_batchs_limit_counts_nearly_every_expert():
    deployment = Deployment(shape=PRESETS["qwen3-30b-a3b"].shape(""), card=find_card("h100"))
    alone, many = (
        limit_of(deployment, PeakRates(3, 700), [(1, 100)] * count, count, 0).output_tokens_per_s
        for count in (1, 100)
    )
    assert (alone, many) == pytest.approx([3e12 / 6.1e9, 100 * 3e12 / 61e9], rel=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mlp_only_layers": [0]}, "experts in only some layers"),
        ({"decoder_sparse_step": 2}, "experts in only some layers"),
        ({"num_experts_per_tok": 13}, "num_experts_per_tok of at most"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn' RoPE"),
        ({"model_type": "qwen2_moe"}, "mixture of experts"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_weight_is_read(tmp_path, change, message):
    save_random_experts(tmp_path, "qwen3_moe")
    for weights in tmp_path.glob("*.safetensors"):
        weights.unlink()
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        build_core(EngineSettings(device=Device.CPU, model=str(tmp_path)), None, print)


def test_weights_that_cannot_fit_are_refused_before_they_are_looked_for(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(find_source("qwen3-30b-a3b").data | {"num_experts": 8192})
    )
    with pytest.raises(InputError, match=r"take 6,?9\d\d\.\d GiB"):
        build_core(EngineSettings(device=Device.CPU, model=str(tmp_path)), None, print)


@pytest.mark.parametrize(
    "step",
    [Shape(8, 96), Shape(8, 96, prefixes=1, prefix_tokens=64), Shape(prompts=1, new_tokens=8)],
    ids=["decodes", "decodes that share a prefix", "a prompt"],
)
def test_with_random_weights_each_token_chooses_its_own_experts(tmp_path, monkeypatch, step):
    shape = {
        "num_hidden_layers": 6,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "moe_intermediate_size": 8,
    }
    config = find_source("qwen3-30b-a3b").data | shape | {"vocab_size": 4096, "num_experts": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = EngineSettings(device=Device.CPU, model=str(tmp_path), random_weights=True, max_kv_tokens=4096)
    (core, _), mix, counts = build_core(settings, None, print), TorchKernels.mix_and_norm, []

    def counting(kernels, x, experts, *rest):
        if len(x) == 8:
            counts.append(len((x @ experts.router.T).topk(8).indices.unique()))
        return mix(kernels, x, experts, *rest)

    monkeypatch.setattr(TorchKernels, "mix_and_norm", counting)
    core.executor._kv_cache.fill_(1)  # as if earlier shapes had left like keys and values
    Probe(core).measure(step, 0, with_idle=False)
    assert fmean(counts) == pytest.approx(64 * (1 - (1 - 8 / 64) ** 8), rel=0.1)
