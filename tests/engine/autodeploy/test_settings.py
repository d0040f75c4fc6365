"""Which backend runs, what reaches it, and what it refuses."""

import gc
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from typer.testing import CliRunner

from batchscope.cli.main import app
from batchscope.engine.autodeploy import deploy
from batchscope.engine.models.checkpoint import LARGE_MODEL, PRESETS, find_source
from batchscope.engine.models.config_json import parse_config
from batchscope.errors import InputError
from batchscope.records.choices import Backend, Dtype, Quant, RmsNorm
from tests.support.autodeploy import deployed
from tests.support.models import decode_greedily, random_prompts, save_random_model, worst_error
from tests.support.processes import diagnose_json

OWN_CODE = """
from pathlib import Path

import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM

Path({ran!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, position_ids=None, **more):
        x = self.model.embed_tokens(input_ids)
        {change}
        return super().forward(inputs_embeds=x, position_ids=position_ids, **more)
"""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, save_random_model(folder, "qwen2", num_hidden_layers=1)


def edited(folder, copy, **changes):
    shutil.copytree(folder, copy)
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    return copy


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_an_unknown_model_takes_autodeploy_and_says_so(qwen, tmp_path):
    said = []
    core, _ = deployed(qwen[0], said.append, backend=Backend.AUTO, dump_graph=str(tmp_path / "dump"))
    assert (core.info.backend, core.info.rmsnorm, core.info.compile) == ("autodeploy", "torch", False)
    assert any("'qwen2'" in line and "Using --backend autodeploy" in line for line in said)
    assert any("paged_attention 1, rope 1, rms_norm 3" in line for line in said)
    dumps = [path.read_text() for path in sorted((tmp_path / "dump").iterdir())]
    assert len(dumps) == 1 + len(core.info.passes)
    assert ("rsqrt" in dumps[0], "rsqrt" in dumps[-1], "add_rms_norm" in dumps[-1]) == (True, False, True)


def test_an_engine_that_is_dropped_frees_its_weights(tmp_path):
    save_random_model(tmp_path, "gpt2", num_hidden_layers=1)
    core, _ = deployed(tmp_path)
    storages = [StorageWeakRef(each.untyped_storage()) for each in core.executor._model.body.buffers()]
    del core
    gc.collect()
    assert {storage.expired() for storage in storages} == {True}


def test_a_llama_that_names_its_own_code_may_still_run_natively(qwen, tmp_path):
    folder = edited(qwen[0], tmp_path / "m", model_type="llama", auto_map={"AutoModelForCausalLM": "a.B"})
    said = []
    assert deployed(folder, said.append, backend=Backend.NATIVE)[0].info.backend == "native"
    assert any("own code is not used" in line for line in said)


def test_weights_that_were_joined_are_not_held_twice(qwen, monkeypatch):
    storages, load = {}, deploy.load_source_model

    def watched(*given, **more):
        model = load(*given, **more)
        storages.update({name: StorageWeakRef(x.untyped_storage()) for name, x in model.named_parameters()})
        return model

    monkeypatch.setattr(deploy, "load_source_model", watched)
    core, _ = deployed(qwen[0], random_weights=True)
    freed = {name.split(".")[-2] for name, storage in storages.items() if storage.expired()}
    assert (freed, core.busy) == ({"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}, False)


def test_the_preset_is_the_same_model_to_both_backends():
    assert parse_config(find_source(LARGE_MODEL).data, LARGE_MODEL) == PRESETS[LARGE_MODEL]


def test_bench_sets_the_backends_side_by_side_from_a_config_alone(tmp_path):
    save_random_model(tmp_path, "llama", num_hidden_layers=1)
    flags = [
        "--model",
        tmp_path / "config.json",
        "--random-weights",
        "--device",
        "cpu",
        "--requests",
        3,
        "--osl",
        3,
    ]
    native = run("bench", *flags, "--compare", "backend=_autodeploy,rmsnorm=torch")
    assert [each["settings"]["backend"] for each in (native, *native["compared"])] == ["native", "autodeploy"]
    assert native["compared"][0]["output_tokens"] == 9
    assert (
        native["compared"][0]["settings"]["memory"]["weights_bytes"]
        == native["settings"]["memory"]["weights_bytes"]
    )


def test_generate_tune_and_calibrate(qwen, tmp_path, without_plots):
    flags = ["--model", qwen[0], "--device", "cpu"]
    result = run("generate", *flags, "--max-tokens", 5, "w7")
    expected = qwen[1].generate(torch.tensor([[7]]), do_sample=False, max_new_tokens=5)[0, 1:].tolist()
    assert (result["token_ids"], result["text"].split()) == (expected, [f"w{token}" for token in expected])
    run("calibrate", *flags, "--duration", 0.5, "--out", tmp_path / "p.yaml")
    load = ["--max-batch-size", "1,4", "--concurrency", 4, "--osl", 4, "--out", tmp_path / "t"]
    tuned = run("tune", "--profile", tmp_path / "p.yaml", "--verify", *load)
    assert {each["measured"]["engine"]["backend"] for each in tuned["verified"]} == {"autodeploy"}


def test_a_sweeps_settings_reach_the_server(qwen, tmp_path):
    flags = ["--model", qwen[0], "--device", "cpu", "--no-fusion", "--dtype", "bfloat16", "--random-weights"]
    result = diagnose_json("sweep", *flags, "--concurrency", 2, "--osl", 4, "--out", tmp_path)
    info = json.loads((tmp_path / "run.json").read_text())["engine_info"]
    assert (result["levels"][0]["failed"], info["backend"], info["dtype"]) == (0, "autodeploy", "bfloat16")
    assert list(info["passes"]) == ["simplify", "linear", "paged_attention", "last_tokens"]


def test_compile_gives_the_same_logits_and_no_request_waits_for_it(qwen, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):  # all but inductor's C++, which takes a minute
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda body, **how: compile_(body, backend=backend, **how))
    core, settings = deployed(qwen[0], compile=True, max_num_tokens=32)
    at_start = len(graphs)
    tokens, logits, _ = decode_greedily(core.executor, settings, random_prompts([70, 1, 9]), [2, 6, 4])
    assert worst_error(qwen[1], tokens, logits) < 1e-4
    assert core.info.compile
    assert 0 < at_start == len(graphs)


@pytest.mark.parametrize(
    ("config", "given", "message"),
    [
        ({"model_type": "mamba", "state_size": 16}, {}, "state-space"),
        ({"layer_types": ["linear_attention"]}, {}, "layers of the type 'linear_attention'"),
        ({"num_experts": 8}, {}, "mixture of experts"),
        ({"rope_parameters": {"rope_type": "longrope"}}, {}, "'longrope' RoPE"),
        ({"quantization_config": {"bits": 4}}, {}, "quantized"),
        (
            {"model_type": "gemma2", "head_dim": 16, "sliding_window": 8},
            {"random_weights": True},
            "soft-capped",
        ),
        ({"model_type": "bert"}, {"random_weights": True}, "not causal"),
        ({"model_type": "bloom"}, {"random_weights": True}, "attention interface"),
        ({"model_type": "none"}, {}, "does not know"),
        ({"num_hidden_layers": 2, "layer_types": None}, {}, r"lack model\.layers\.1"),
        (
            {"model_type": "llama", "auto_map": {"AutoModelForCausalLM": "a.B"}},
            {},
            "uses .*bias. To run it, add",
        ),
        ({"intermediate_size": 96}, {}, "transformers cannot load"),
        ({}, {"backend": Backend.NATIVE}, "Try --backend autodeploy"),
        ({}, {"quant": Quant.FP8}, "native backend's alone"),
        ({}, {"rmsnorm": RmsNorm.TRITON}, "a GPU's kernel"),
        (
            {"model_type": "llama"},
            {"backend": Backend.AUTO, "compile": True},
            "--compile needs --backend autodeploy",
        ),
    ],
)
def test_refusals(qwen, tmp_path, config, given, message):
    with pytest.raises(InputError, match=message):
        deployed(edited(qwen[0], tmp_path / "model", **config), **given)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("bert", "not causal"),
        ("falcon", "attention interface"),
        ("gptj", "attention interface"),
        ("bloom", "ALiBi"),
        ("granite_swa", "attention sinks"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_looked_for(tmp_path, monkeypatch, kind, message):
    monkeypatch.setattr(deploy, "check_weights_fit", lambda *_: None)  # these are of full size
    transformers.CONFIG_MAPPING[kind]().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"cannot be served: .*{message}"):
        deployed(tmp_path)


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_looked_for(tmp_path):
    transformers.Qwen2Config(intermediate_size=1 << 26).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="GiB is free"):
        deployed(tmp_path)


def test_pickled_weights_are_not_read(qwen, tmp_path):
    folder = edited(qwen[0], tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        deployed(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("x = 2 * x", None),
        ("x = x + 0.02 * x.roll(1, 1)", "mix tokens"),
        ("x = x + torch.arange(x.shape[1], dtype=x.dtype)[:, None] / 999", "positions that it counts itself"),
    ],
    ids=["served", "faint-mixing", "own-positions"],
)
def test_a_repositorys_code_runs_only_when_trusted_and_is_checked(tmp_path, change, message, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    save_random_model(tmp_path / "plain", "llama", num_hidden_layers=1)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder = edited(tmp_path / "plain", tmp_path / tmp_path.name, model_type="own", auto_map=classes)
    (folder / "own.py").write_text(OWN_CODE.format(ran=str(tmp_path / "ran"), change=change))
    with pytest.raises(InputError, match="add --trust-remote-code"):
        deployed(folder, backend=Backend.AUTO)
    assert not (tmp_path / "ran").exists()
    if message:
        with pytest.raises(InputError, match=message):
            deployed(folder, trust_remote_code=True, dtype=Dtype.BFLOAT16)
    else:
        assert deployed(folder, trust_remote_code=True)[0].info.passes["paged_attention"] == 1
    assert (tmp_path / "ran").exists()
