"""Calibration, on a made-up GPU whose costs the simulator's model does not share, and on a real CPU."""

import functools
import math

import msgspec
import pytest

from batchscope.engine.build import LoadedModel
from batchscope.engine.calibration import calibrate
from batchscope.engine.executors.graph_sizes import are_long_prompts
from batchscope.engine.simulator import device
from batchscope.engine.simulator.profile import StepMemory, write_profile
from batchscope.engine.simulator.step_memory import step_bytes
from batchscope.perf.step_time import StepTime
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from tests.support.in_process import diagnose, diagnose_json
from tests.support.models import save_random_llama
from tests.support.tuning import trial_of


def made_up_device_ms(_, step):
    tiles = math.ceil((step.graph_rows or step.tokens) / 64) * 64
    matmuls = math.hypot(4.6, 0.02 * tiles) + math.hypot(0.35, 0.0016 * step.yields)
    kv_ms = (step.kv_tokens - 0.6 * step.reread_kv_tokens + step.prompt_kv_tokens) * 4.3e-5
    is_long = are_long_prompts(step.prompt_pairs, step.prompt_tokens, is_fp8=False)
    return matmuls + kv_ms + step.prompt_pairs * (1.3e-6 if is_long else 2.5e-6)


def made_up_host_ms(_, step):
    return 0.3 + 0.004 * step.decodes + 0.0003 * step.prompt_tokens, 0.4 if step.graph_rows else 14


def use_made_up_gpu(patch):
    patch.setattr(StepTime, "device_ms", made_up_device_ms)
    patch.setattr(StepTime, "host_ms", made_up_host_ms)
    patch.setattr(
        device, "step_bytes", lambda _, tokens, requests: (400 << 20) + 90_000 * tokens + 5 * requests
    )


def profile_for(settings):
    return device.device_for(settings).measured


@pytest.fixture(scope="module")
def profiles(tmp_path_factory):
    """One that only says that the card has graphs, and what calibration makes of that card."""
    bare, measured = (tmp_path_factory.mktemp("profiles") / name for name in ("bare.yaml", "measured.yaml"))
    base = profile_for(EngineSettings())
    write_profile(
        msgspec.structs.replace(base, steps=[msgspec.structs.replace(s, graph_rows=1) for s in base.steps]),
        bare,
    )
    with pytest.MonkeyPatch.context() as patch:
        use_made_up_gpu(patch)
        settings = EngineSettings(device=Device.SIM, profile=str(bare))
        write_profile(calibrate(LoadedModel(settings, print), settings, 70, print), measured)
    with pytest.MonkeyPatch.context() as patch:  # reading one takes longer than a trial does
        patch.setattr(device, "read_profile", functools.cache(device.read_profile))
        yield str(bare), str(measured)


def test_calibration_covers_graphs_long_prompts_and_the_host(profiles):
    steps = profile_for(EngineSettings(profile=profiles[1])).steps
    assert {1, 8, 1024, 2048} <= {step.graph_rows for step in steps}
    assert max(step.context for step in steps if step.new_tokens > 1) > 32_768
    assert any(step.decodes for step in steps) and any(step.waits_for_host for step in steps)
    first = next(step for step in steps if (step.requests, step.new_tokens) == (1, 1))
    assert (first.host_ms, first.idle_ms) == pytest.approx((0.704, 0.304), abs=0.01)


@pytest.mark.parametrize(
    ("load", "engine"),
    [
        ({"concurrency": 37, "isl": "100-700", "osl": "20-90"}, {}),
        ({"concurrency": 300, "isl": "20-90", "osl": "20-60"}, {"overlap": False}),
        ({"concurrency": 30, "isl": "200", "osl": "30"}, {"cuda_graphs": False}),
        ({"concurrency": 12, "isl": "3000-9000", "osl": "40"}, {"max_num_tokens": 700}),
        (
            {"concurrency": 40, "isl": "50", "osl": "50-200"},
            {"max_kv_tokens": 3000, "policy": "max_utilization"},
        ),
        ({"concurrency": 50, "isl": "2500", "osl": "40-90", "prefix_tokens": 2300, "prefixes": 3}, {}),
        ({"concurrency": 40, "isl": "4000", "osl": "30"}, {"max_num_tokens": 600_000}),
    ],
)
def test_the_profile_predicts_workloads_that_it_did_not_time(profiles, load, engine):
    load = load | {"requests": 3 * load["concurrency"]}
    predicted = trial_of(load, profile=profiles[1], **engine)
    with pytest.MonkeyPatch.context() as patch:
        use_made_up_gpu(patch)
        true = trial_of(load, profile=profiles[0], **engine)
    assert predicted.output_tokens_per_s == pytest.approx(true.output_tokens_per_s, rel=0.04)
    assert predicted.itl_ms.p50 == pytest.approx(true.itl_ms.p50, rel=0.05)
    assert predicted.ttft_ms.p50 == pytest.approx(true.ttft_ms.p50, rel=0.1)
    assert predicted.kv_tokens == pytest.approx(true.kv_tokens, rel=0.001)
    assert predicted.output_tokens_per_s_range is None


def test_a_cpu_is_calibrated_tuned_and_verified(tmp_path, without_plots):
    save_random_llama(tmp_path / "model")
    flags = [
        "--device",
        "cpu",
        "--model",
        tmp_path / "model",
        "--duration",
        1,
        "--out",
        tmp_path / "cpu.yaml",
    ]
    assert diagnose_json("calibrate", *flags)["steps"] >= 10
    written, again = (tmp_path / "cpu.yaml").read_text(), diagnose("calibrate", *flags)
    assert again.returncode == 2 and "--replace" in again.stderr
    assert (tmp_path / "cpu.yaml").read_text() == written

    done = diagnose(
        *("tune", "--profile", tmp_path / "cpu.yaml", "--max-num-tokens", "8,32,128,512", "--concurrency", 4),
        *("--verify", "--out", tmp_path / "tune"),
    )
    assert done.returncode == 0 and "Simulated / measured on" in done.stdout
    assert done.stderr.count("Loading ") == 1
    result = msgspec.json.decode((tmp_path / "tune" / "result.json").read_bytes())
    assert len(result["verified"]) == 3 and not result["estimated"]
    assert result["recommended"] in [each["settings"] for each in result["verified"]]
    for each in result["verified"]:
        predicted, measured = each["predicted"], each["measured"]
        assert predicted["simulated"] and not measured["simulated"]
        assert predicted["output_tokens"] == measured["output_tokens"] == 8 * 32
        assert measured["engine"]["max_num_tokens"] == each["settings"]["max_num_tokens"]


def test_long_steps_take_the_memory_that_the_longest_measured_ones_imply():
    sizes = [(512, 256), (4096, 256), (4096, 2048), (16_384, 256), (32_768, 256)]
    points = [StepMemory(*size, max(0.6 + size[1] / 4096, size[0] / 16_384)) for size in sizes]
    profile = msgspec.structs.replace(profile_for(EngineSettings()), step_memory=points)
    assert step_bytes(profile, 262_144, 256) == pytest.approx(16 << 30)
    assert step_bytes(profile, 512, 256) == pytest.approx(0.66 * 2**30, rel=0.1)
