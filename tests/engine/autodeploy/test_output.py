"""The autodeploy backend against transformers, in float32 on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from batchscope.engine.models.checkpoint import SMALL_MODEL, find_source, with_files
from batchscope.engine.scheduling.request import Request
from batchscope.engine.text.tokenizer import CheckpointTokenizer
from batchscope.errors import InputError
from batchscope.records.choices import Dtype, Policy
from tests.engine.test_cpu import PROMPTS
from tests.support.autodeploy import FAMILIES, WINDOW, deployed
from tests.support.models import (
    LLAMA3_ROPE,
    assert_greedy,
    decode_greedily,
    random_prompts,
    save_random_model,
    worst_error,
)

LLAMA_SITES = {
    "linear": 0,
    "paged_attention": 2,
    "rope": 2,
    "rms_norm": 5,
    "joined_matmuls": 4,
    "gated_activation": 2,
    "qkv_attention": 2,
    "last_tokens": 3,
    "residual_norm": 4,
}
OTHER_SITES = {
    "qwen3": {"rms_norm": 9, "qkv_attention": 0},  # it normalizes its queries and keys
    "phi3": {"joined_matmuls": 0},  # its own are joined
    "gpt2": dict.fromkeys(LLAMA_SITES, 0)
    | {"linear": 8, "paged_attention": 2, "qkv_attention": 2, "last_tokens": 3},
    "gemma3_text": {"rms_norm": 13, "gated_activation": 0, "qkv_attention": 0},
}
TIGHT = {"tokens_per_block": 4, "max_num_tokens": 24, "max_kv_tokens": 96, "policy": Policy.MAX_UTILIZATION}


def generated(reference, prompts, count):
    reference.generation_config.eos_token_id = None
    options = {"do_sample": False, "max_new_tokens": count}
    inputs = map(torch.tensor, ([prompt] for prompt in prompts))
    return [reference.generate(x, attention_mask=torch.ones_like(x), **options)[0].tolist() for x in inputs]


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_batched_chunked_and_preempted(tmp_path, kind):
    reference = save_random_model(tmp_path, kind, **FAMILIES[kind])
    core, settings = deployed(tmp_path, **TIGHT)
    assert {name: core.info.passes[name] for name in LLAMA_SITES} == LLAMA_SITES | OTHER_SITES.get(kind, {})
    prompts = random_prompts([1, 5, 17, 5 * WINDOW])
    tokens, logits, plans = decode_greedily(core.executor, settings, prompts, [2 * WINDOW] * len(prompts))
    assert tokens == generated(reference, prompts, 2 * WINDOW)
    assert worst_error(reference, tokens, logits) < 1e-4
    assert any(plan.num_paused for plan in plans)
    assert any(plan.generation and plan.context for plan in plans)
    assert core.info.memory.weights_bytes == pytest.approx(4 * reference.num_parameters(), rel=0.01)


@pytest.mark.parametrize(("name", "layers"), [(SMALL_MODEL, 30), ("openai-community/gpt2", 12)])
def test_greedy_tokens_of_real_checkpoints_with_overlap(name, layers):
    try:
        folder = with_files(find_source(name)).folder
    except InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded")
    prompts = list(map(CheckpointTokenizer(folder).encode, PROMPTS[:4]))
    core, _ = deployed(folder, overlap=True, max_num_tokens=32, tokens_per_block=8)
    sequences = [core.scheduler.add(Request(index, prompt, 12)) for index, prompt in enumerate(prompts)]
    while core.busy:
        core.step()
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_greedy(reference, prompts, [sequence.tokens for sequence in sequences], 12)
    assert core.info.passes["qkv_attention"] == layers


@pytest.mark.parametrize(
    ("shape", "given", "bound"),
    [
        ({"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}, {}, 1e-4),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}, {}, 1e-4),
        ({}, {"fusion": False}, 1e-4),
        ({}, {"dtype": Dtype.BFLOAT16}, 0.05),
    ],
    ids=["llama3-rope-and-biases", "yarn", "no-fusion", "bfloat16"],
)
def test_variants_and_steps_that_yield_nothing(tmp_path, shape, given, bound):
    reference = save_random_model(tmp_path, "llama", **shape)
    core, settings = deployed(tmp_path, max_num_tokens=128, **given)
    tokens, logits, plans = decode_greedily(core.executor, settings, random_prompts([400, 3]), [4, 4])
    assert not plans[0].yielding
    assert worst_error(reference, tokens, logits) < bound
    assert (
        core.info.passes.get("rope")
        == core.info.passes.get("gated_activation")
        == (2 if settings.fusion else None)
    )
