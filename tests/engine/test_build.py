"""Choosing a device and a model, sizing the pool, and refusing what cannot be served."""

import json

import pytest

from batchscope.engine import build
from batchscope.engine.clock import VirtualClock
from batchscope.engine.models.checkpoint import LARGE_MODEL, PRESETS
from batchscope.engine.models.config_json import parse_config
from batchscope.engine.scheduling.memory import describe_memory
from batchscope.errors import InputError
from batchscope.records.choices import Backend, Device
from batchscope.records.settings import EngineSettings
from tests.support.models import save_random_llama


def start(**settings):
    notices = []
    core, _ = build.build_core(EngineSettings(**settings), VirtualClock(), notices.append)
    return core.info, " ".join(notices)


def test_the_preset_has_llamas_size():
    config = PRESETS[LARGE_MODEL]
    assert (config.num_parameters, 2 * config.kv_values_per_token) == (8_030_261_248, 128 * 1024)


def test_a_config_from_before_transformers_5_gives_the_presets_shape():
    data = {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    }
    assert parse_config(data, "m") == PRESETS[LARGE_MODEL]


def test_a_token_cap_sets_the_pool_and_the_budget_says_so():
    info, _ = start(device=Device.SIM, max_kv_tokens=2550, tokens_per_block=64)
    assert (info.memory.kv_blocks, info.memory.kv_bytes) == (40, 320 << 20)
    assert "40 blocks x 64 = 2,560 tokens; capped by --max-kv-tokens" in describe_memory(info)


def test_the_pool_follows_its_fraction_and_shrinks_with_the_token_budget():
    def blocks(**settings):
        return start(device=Device.SIM, **settings)[0].memory.kv_blocks

    assert blocks(kv_fraction=0.45) == pytest.approx(blocks() / 2, abs=1)
    assert blocks(max_kv_tokens=10**9) == blocks()
    assert blocks(max_num_tokens=409_600) < 0.65 * blocks()
    with pytest.raises(InputError, match="No room for a KV pool"):
        blocks(max_num_tokens=4_096_000)


def test_without_torch_the_simulator_runs_and_says_why(monkeypatch):
    monkeypatch.setattr(build, "find_spec", lambda name: None)
    info, notices = start()
    assert info.simulated
    assert "PyTorch is not installed" in notices
    for settings in ({"device": Device.CPU}, {"model": "some/checkpoint"}):
        with pytest.raises(InputError, match=r"pip install -e '/.*\[engine\]'"):
            start(**settings)


def test_without_a_gpu_the_preset_is_simulated_and_cuda_is_refused(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert start(model=LARGE_MODEL)[0].simulated
    with pytest.raises(InputError, match="no NVIDIA GPU"):
        start(device=Device.CUDA)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn' RoPE"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_size": "large"}, "hidden_size"),
        (
            {"intermediate_size": 100},
            r"gate_proj.weight .* is \(128, 64\), but config.json implies \(100, 64\)",
        ),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"vocab_size": 10**11}, "GiB is free"),
    ],
)
def test_a_checkpoint_that_would_be_served_wrongly_is_refused(tmp_path, change, message):
    save_random_llama(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        start(device=Device.CPU, backend=Backend.NATIVE, model=str(tmp_path))
