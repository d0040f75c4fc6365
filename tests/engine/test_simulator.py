"""Step times from a profile, estimates for other cards and models, and fast-forwarding."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from batchscope.engine.build import build_core
from batchscope.engine.clock import VirtualClock
from batchscope.engine.executors.cuda_graphs import graph_layouts
from batchscope.engine.executors.cuda_inputs import HostInputs
from batchscope.engine.executors.trial_steps import trial_chunk
from batchscope.engine.kernels.attention_work import Heads
from batchscope.engine.scheduling.batch import Batch
from batchscope.engine.scheduling.plan import StepPlan
from batchscope.engine.scheduling.request import Request, Sampling
from batchscope.engine.simulator.device import device_for, held_by, step_time_of
from batchscope.engine.simulator.profile import SHIPPED, MeasuredStep, write_profile
from batchscope.errors import InputError
from batchscope.perf.cards import find_card, shipped_cards
from batchscope.perf.roofline import Step
from batchscope.perf.step_time import StepTime
from batchscope.records.choices import Device, Policy, Quant
from batchscope.records.settings import EngineSettings
from benchmarks.simulator_accuracy import Simulator, read_kept
from tests.support.simulation import PLAIN

QWEN_7B = {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
}


def device(**settings):
    return device_for(EngineSettings(**settings))


def profile(**settings):
    return device(**settings).measured


def step_ms(found, requests=1, new_tokens=1, context=192):
    return found.time.device_ms(MeasuredStep(requests, new_tokens, context, 1).step)


def simulated(**settings):
    return build_core(EngineSettings(device=Device.SIM, **settings), VirtualClock(), print)[0]


@pytest.fixture
def with_host(tmp_path):
    """The H100's steps, as if they had graphs, a host time of 1 ms and of 12 without a graph."""
    base = profile(profile=PLAIN)
    steps = [
        msgspec.structs.replace(step, graph_rows=tokens, host_ms=1.0, idle_ms=0.4)
        if (tokens := step.requests * step.new_tokens) <= 1024
        else msgspec.structs.replace(step, host_ms=12.0, idle_ms=0.4)
        for step in base.steps
    ]
    write_profile(msgspec.structs.replace(base, steps=steps), path := tmp_path / "host.yaml")
    return str(path)


@pytest.mark.parametrize(
    ("name", "mean", "worst"),
    [
        ("h100", 0.021, 0.13),
        ("h100-fp8", 0.03, 0.17),
        ("h100-experts", 0.01, 0.07),
        ("h100-experts-fp8", 0.015, 0.13),
        ("h200", 0.02, 0.14),
    ],
)
def test_the_model_fits_each_shipped_profile(name, mean, worst):
    found = device(profile=str(SHIPPED[name]))
    steps = [step for step in found.measured.steps if not step.waits_for_host]
    errors = sorted(abs(found.time.device_ms(step.step) / step.ms - 1) for step in steps)
    assert sum(errors) / len(errors) < mean and errors[-1] < worst


@pytest.mark.parametrize(
    ("name", "worst"), [("h100", 0.13), ("h100-experts", 0.05), ("h100-experts-fp8", 0.05)]
)
def test_a_shipped_profile_gives_the_throughputs_of_a_real_h100(name, worst):
    simulator, kept = Simulator(str(SHIPPED[name])), Path(PLAIN).with_name("engine-h100") / f"{name}.jsonl"
    errors = [abs(simulator.errors(real)[0]) for real in read_kept(kept)]
    assert sum(errors) / len(errors) < 0.03 and max(errors) < worst


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_profile_passes_the_checks_on_a_users_file(name, tmp_path):
    assert profile(profile=str(shutil.copy(SHIPPED[name], tmp_path))) == profile(profile=str(SHIPPED[name]))


@pytest.mark.parametrize(
    ("card", "quant", "name", "is_estimate"),
    [
        ("h100", Quant.FP8, "h100-fp8", False),
        ("h200", Quant.NONE, "h200", False),
        ("h200", Quant.FP8, "h100-fp8", True),
        ("l4", Quant.NONE, "h100", True),
    ],
)
def test_the_nearest_shipped_profile_is_taken(card, quant, name, is_estimate):
    found = device(profile=card, quant=quant)
    assert (found.measured, found.uncertainty > 1) == (profile(profile=str(SHIPPED[name])), is_estimate)


def test_more_work_never_takes_less_time_even_with_a_noisy_profile():
    steps = [
        msgspec.structs.replace(step, ms=50 - index)
        for index, step in enumerate(profile(profile=PLAIN).steps)
    ]
    model = step_time_of(msgspec.structs.replace(profile(profile=PLAIN), steps=steps))
    times = [model.device_ms(Step(decodes=count, kv_tokens=200 * count)) for count in range(1, 2000, 50)]
    assert times == pytest.approx(sorted(times), rel=0.01) and times[0] > 0


def test_the_h200_estimated_from_its_peak_rates_is_near_its_measured_steps():
    h100 = device().time
    model = StepTime(
        replace(h100.deployment, card=held_by(find_card("h200"), h100.deployment.card)),
        h100.constants,
    )
    # That profile's kernels read a shared prefix once for each request.
    steps = [step for step in profile(profile="h200").steps if not (step.waits_for_host or step.prefixes)]
    ratios = [model.device_ms(step.step) / step.ms for step in steps]
    assert sum(abs(ratio - 1) for ratio in ratios) / len(ratios) < 0.06
    assert sum(max(ratio, 1 / ratio) > device(profile="a100").uncertainty for ratio in ratios) <= 2


@pytest.mark.parametrize("name", [card.name for card in shipped_cards()])
def test_each_card_has_times_that_its_ceilings_allow_and_says_if_they_are_estimates(name):
    found = device(profile=name)
    weights_ms = 15e9 / found.ceilings.memory_tb_per_s / 1e9
    matmuls_ms = 8192 * 2 * 7e9 / found.ceilings.matmul_tflop_per_s / 1e9
    assert weights_ms < step_ms(found) < 1.1 * weights_ms + 1.5
    assert matmuls_ms < step_ms(found, 64, 128, 128) < 1.2 * matmuls_ms
    assert ("(estimated)" in simulated(profile=name).info.device_name) == (name not in ("h100", "h200"))


def test_a_cards_name_may_be_spelled_as_people_do():
    assert {device(profile=name).name for name in ("RTX 4090", "rtx4090", "rtx-4090")} == {
        "NVIDIA GeForce RTX 4090"
    }


def test_another_model_scales_by_its_shape_and_is_less_certain(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(QWEN_7B))
    base, qwen = device(), device(model=str(path))
    assert step_ms(qwen) == pytest.approx(
        step_ms(base) * 7.07 / 7.5, rel=0.02
    )  # by the weights that are read
    assert qwen.uncertainty > base.uncertainty
    assert step_ms(device(model=str(tmp_path))) == step_ms(qwen)
    blocks = [simulated(model=model).info.memory.kv_blocks for model in (None, str(path))]
    assert blocks[1] == pytest.approx(blocks[0] * 128 / 56, rel=0.03)  # KiB a token


def test_experts_cost_little_for_one_request_and_much_for_many():
    dense, experts = device(), device(model="Qwen3-30B-A3B")
    assert step_ms(experts) < step_ms(dense) < step_ms(experts, 64) / 3
    assert "(estimated)" in simulated(model="gpt-oss-20b").info.device_name


def test_fp8_doubles_the_pool_and_shortens_steps():
    assert 0.5 < step_ms(device(quant=Quant.FP8)) / step_ms(device()) < 0.75
    assert simulated(quant=Quant.FP8).info.memory.kv_blocks > 2 * simulated().info.memory.kv_blocks


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "jamba"}, "'jamba', whose cost is not modelled"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized with 'bitsandbytes'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"hidden_size": 4}, "heads have no size"),
        ({"num_hidden_layers": 300}, "GiB is free on the NVIDIA H100"),
    ],
)
def test_a_model_that_cannot_be_estimated_is_refused(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_7B | change))
    with pytest.raises(InputError, match=message):
        simulated(model=str(tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version: 1", "format_version: 2\nnovel: 1", "Upgrade batchscope"),
        ("model: llama-3.1-8b", "model: other", "needs a shape"),
        ("context: 128,", "context: 12,", "context includes new_tokens"),
        ("ms: 6.1", "ms: .nan", r"steps\[0\].ms"),
    ],
)
def test_a_bad_profile_is_refused_by_name(tmp_path, old, new, message):
    write_profile(profile(profile=PLAIN), path := tmp_path / "profile.yaml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        profile(profile=str(path))


def test_the_host_shows_without_overlap_and_without_graphs(with_host):
    def decode(**settings):
        core = simulated(profile=with_host, **settings)
        for number in range(5):
            core.scheduler.add(Request(number, [number] * 100, 20))
        return [core.step().iteration for _ in range(10)][-1]

    usual = decode()
    assert (usual.graph_batch_size, usual.graph_padding) == (8, 3)
    assert usual.step_ms == pytest.approx(usual.device_ms, abs=0.002)
    assert decode(overlap=False).step_ms == pytest.approx(usual.step_ms + 0.4, abs=0.01)
    eager = decode(cuda_graphs=False)
    assert (eager.graph_batch_size, eager.step_ms) == (None, pytest.approx(12, abs=0.01))


@pytest.mark.parametrize(
    ("quant", "context", "graph_rows"),
    [(Quant.NONE, 3072, None), (Quant.FP8, 3072, 1024), (Quant.FP8, 9216, None)],
)
def test_a_long_chunk_leaves_its_graph_later_in_fp8(quant, context, graph_rows):
    executor = simulated(quant=quant).executor
    plan = StepPlan([], [trial_chunk(1024, context, 32, Sampling())])
    assert executor.collect(executor.launch(plan)).graph_rows == graph_rows


def test_steps_are_padded_to_the_graph_that_the_gpu_would_replay(with_host):
    core, rng, seen = simulated(profile=with_host, overlap=False, max_batch_size=300), random.Random(0), set()
    layouts = sorted(graph_layouts(300, 8192, Heads(4, 2048)))
    for number in range(60):
        for index in range(rng.choice([0, 0, 1, 5, 120])):
            core.scheduler.add(Request(1000 * number + index, [index] * rng.choice([2, 3, 40]), 9))
        if core.busy:
            plan = core.scheduler.schedule()
            needed = HostInputs.of(Batch.pack(plan, 32), Heads(4, 2048)).layout
            alike = (x for x in layouts if bool(x.prompt_items) == bool(needed.prompt_items))
            graph = next((layout for layout in alike if layout.rows >= needed.rows), None)
            expected = graph.rows if graph and needed.prompt_items <= graph.prompt_items else None
            result = core.executor.collect(core.executor.launch(plan))
            core.scheduler.complete(plan, result.tokens)
            assert result.graph_rows == expected
            seen.add((bool(plan.context), expected is None))
    assert seen == {(False, False), (True, False), (True, True)}


@pytest.mark.parametrize("seed", range(24))
def test_fast_forwarding_changes_no_step_time_or_token(seed, with_host):
    def run(skips):
        rng = random.Random(seed)
        core = simulated(
            profile=rng.choice([with_host, "h100"]),
            policy=list(Policy)[seed % 3],
            max_kv_tokens=rng.choice([400, 900, 9000]),
            max_batch_size=rng.choice([3, 64]),
            max_num_tokens=rng.choice([40, 8192]),
            tokens_per_block=rng.choice([4, 16]),
            host_ms=rng.choice([0, 9]),
        )
        due_s, start_s = sorted(rng.uniform(0, 2) for _ in range(15)), core.clock.now_s()
        sequences, steps, times_s, skipped_steps = [], [], [], 0
        while due_s or core.busy:
            while due_s and start_s + due_s[0] <= core.clock.now_s():
                due_s.pop(0)
                prompt = [7] * rng.randint(0, 40) + [rng.choice([len(sequences), 128_240])] * rng.randint(
                    1, 50
                )
                stops = frozenset({30} if rng.random() < 0.1 else ())
                request = Request(len(sequences), prompt, rng.randint(1, 120), stop_token_ids=stops)
                sequences.append(core.scheduler.add(request))
            until_s = start_s + due_s[0] if due_s else float("inf")
            if not core.busy:
                core.clock.sleep_until(until_s)
            elif skips and (skipped := core.fast_forward(until_s)):
                steps += skipped.iterations
                times_s += [(time_s, number) for time_s in skipped.times_s for number in skipped.request_ids]
                skipped_steps += len(skipped.times_s)
            else:
                step = core.step()
                steps.append(step.iteration)
                times_s += [(core.clock.now_s(), output.request_id) for output in step.outputs]
        assert skipped_steps > 20 or not skips
        return steps, times_s, [sequence.tokens for sequence in sequences]

    assert run(skips=True) == run(skips=False)
