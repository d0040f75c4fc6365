"""The CPU executor against transformers, in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from batchscope.engine.build import build_core
from batchscope.engine.executors.cpu import CpuExecutor, load_model
from batchscope.engine.models.fp8 import FP8_MAX, kv_scales
from batchscope.engine.scheduling.request import Request
from batchscope.engine.text.tokenizer import CheckpointTokenizer
from batchscope.records.choices import Device, Dtype, Policy, Quant
from batchscope.records.settings import EngineSettings
from tests.support.models import (
    LLAMA3_ROPE,
    assert_greedy,
    decode_greedily,
    random_prompts,
    save_random_llama,
    scheduler_for,
    worst_error,
)

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Hi",
    "Once upon a time, in a village by the sea, there lived an old fisherman who had never caught a fish. "
    "Every morning he rowed out past the rocks, and every evening he came home and",
    "Water boils at 100 degrees because",
    "Übersetze ins Englische: Guten Morgen!",
]
NEW_TOKENS = 24


@pytest.fixture(scope="module")
def real(smol):
    """Our model, the prompts, and a check of their tokens against transformers."""
    reference = AutoModelForCausalLM.from_pretrained(smol.folder, dtype=torch.float32)
    prompts = list(map(CheckpointTokenizer(smol.folder).encode, PROMPTS))
    checked = []

    def check(tokens):
        if tokens not in checked:
            assert_greedy(reference, prompts, tokens, NEW_TOKENS)
            checked.append(tokens)

    return load_model(smol, EngineSettings()), prompts, check


@pytest.mark.parametrize(
    ("settings", "happened"),
    [
        pytest.param({}, lambda plan: len(plan.generation) == len(PROMPTS), id="batched"),
        pytest.param(
            {"max_num_tokens": 16, "tokens_per_block": 4},
            lambda plan: (
                plan.generation and any(chunk.start and not chunk.yields_token for chunk in plan.context)
            ),
            id="chunked",
        ),
        pytest.param(
            {"policy": Policy.MAX_UTILIZATION, "max_kv_tokens": 96, "tokens_per_block": 8},
            lambda plan: plan.num_paused,
            id="preempted",
        ),
    ],
)
def test_greedy_tokens_of_the_real_checkpoint(smol, real, settings, happened):
    settings, (model, prompts, check) = EngineSettings(**settings), real
    executor = CpuExecutor(smol, settings, model)
    scheduler = scheduler_for(executor, settings)
    sequences = [scheduler.add(Request(i, prompt, NEW_TOKENS)) for i, prompt in enumerate(prompts)]
    plans = []
    while scheduler.num_requests:
        plans.append(plan := scheduler.schedule())
        scheduler.complete(plan, executor.collect(executor.launch(plan)).tokens)
    assert any(map(happened, plans))
    check([sequence.tokens for sequence in sequences])


@pytest.mark.parametrize(
    "shape",
    [
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 4.0}},
        {"attention_bias": True, "mlp_bias": True},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"head_dim": 32, "num_key_value_heads": 1, "hidden_size": 256, "intermediate_size": 1024},
    ],
    ids=["llama3-rope", "linear-rope", "biases", "tied-mha", "own-head-size-sharded"],
)
def test_logits_of_each_llama_variant(tmp_path, shape):
    checkpoint, reference = save_random_llama(tmp_path, **shape)
    assert checkpoint.config.num_parameters == reference.num_parameters()
    settings = EngineSettings(tokens_per_block=16, max_num_tokens=256, max_kv_tokens=4096)
    lengths = [1, 15, 16, 17, 17, 33, 1200]
    tokens, logits, _ = decode_greedily(
        CpuExecutor(checkpoint, settings), settings, random_prompts(lengths), [20] * len(lengths)
    )
    assert worst_error(reference, tokens, logits) < 1e-3


@pytest.mark.parametrize("dtype", [Dtype.BFLOAT16, Dtype.FLOAT16])
def test_16_bit_types_stay_close(tmp_path, dtype):
    checkpoint, reference = save_random_llama(tmp_path)
    settings = EngineSettings(dtype=dtype, max_kv_tokens=512)
    tokens, logits, _ = decode_greedily(
        CpuExecutor(checkpoint, settings), settings, random_prompts([5, 40]), [8, 8]
    )
    assert 1e-4 < worst_error(reference, tokens, logits) < 0.05


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_speed_changes_no_token(tmp_path, overlap, prefix_cache):
    """Shared prefixes in a pool that is too small, with stop tokens, and an abort between two steps."""
    checkpoint, reference = save_random_llama(tmp_path)
    shared, *tails = random_prompts([21, 1, 3, 4, 9, 11, 2])
    prompts = [shared + tail for tail in tails]
    reference.generation_config.eos_token_id = None
    replies = [
        reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=30)[
            0, len(prompt) :
        ].tolist()
        for prompt in prompts
    ]
    stops = {1: replies[1][9], 4: replies[4][0]}
    for index, token in stops.items():
        del replies[index][replies[index].index(token) + 1 :]
    del replies[0][5:]  # where it is aborted

    settings = EngineSettings(
        device=Device.CPU,
        model=str(checkpoint.folder),
        policy=Policy.MAX_UTILIZATION,
        max_kv_tokens=120,
        tokens_per_block=4,
        max_num_tokens=48,
        overlap=overlap,
        prefix_cache=prefix_cache,
    )
    core, _ = build_core(settings, None, lambda _: None)
    for index, prompt in enumerate(prompts):
        core.scheduler.add(Request(index, prompt, 30, stop_token_ids=frozenset({stops.get(index, -1)})))
    got, steps, dropped = [[] for _ in prompts], [], 0
    while core.busy:
        step = core.step()
        steps.append(step.iteration)
        dropped += max(0, step.iteration.generation_requests - len(step.outputs))
        for output in step.outputs:
            got[output.request_id].append(output.token)
        if len(got[0]) == 5:
            core.scheduler.abort(0)
    assert got == replies
    assert any(step.paused_requests for step in steps)
    assert any(step.cached_tokens for step in steps) == prefix_cache
    assert (dropped > 0) == overlap  # tokens that were in flight when their request ended
    assert core.scheduler.pool.num_free == 30


def test_fp8_stays_near_and_is_not_exact(tmp_path):
    checkpoint, reference = save_random_llama(tmp_path, attention_bias=True, hidden_size=256)
    settings = EngineSettings(quant=Quant.FP8, max_kv_tokens=512)
    executor = CpuExecutor(checkpoint, settings)
    tokens, logits, _ = decode_greedily(executor, settings, random_prompts([5, 40]), [8, 8])
    assert 0.02 < worst_error(reference, tokens, logits) < 0.3
    assert executor.memory.weights_bytes < 0.6 * 4 * checkpoint.config.num_parameters


def test_the_kv_scales_just_hold_the_worst_input():
    weight, bias, gain = torch.randn(12, 64), torch.zeros(12), torch.rand(64) * 5
    # For each row, the normalized input that points along it.
    largest = (torch.nn.functional.rms_norm(weight * gain, [64], gain) * weight).sum(dim=1).numpy()
    key_scale, value_scale = kv_scales(weight, bias - 3, gain, kv_size=2)
    assert value_scale * FP8_MAX == pytest.approx(largest[10:].max() + 3, rel=1e-4)
    assert key_scale * FP8_MAX == pytest.approx((largest[8:10].max() + 3) * 2**0.5, rel=1e-4)
