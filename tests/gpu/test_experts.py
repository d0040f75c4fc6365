"""Mixtures of experts on the CUDA executor, against transformers.

Rounding now and then makes a token choose another expert, in transformers too. That moves its logits
by far more than rounding does, so errors are compared at the median and the 80th percentile.
"""

import copy

import msgspec
import pytest
import torch

from batchscope.engine.executors.cpu import CpuExecutor
from batchscope.records.choices import Dtype, Policy, Quant
from tests.gpu.test_cuda import EDGE_LENGTHS, EDGE_OUTPUTS, build
from tests.support.models import decode_greedily, last_logits, random_prompts, save_random_experts

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

SHAPE = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
OWN = {"qwen3_moe": {"norm_topk_prob": True}, "mixtral": {"intermediate_size": 256}}


@pytest.fixture(scope="module", params=OWN)
def model(request, tmp_path_factory):
    return save_random_experts(
        tmp_path_factory.mktemp("experts"), request.param, **SHAPE, **OWN[request.param]
    )


def usual_errors(exact, tokens, logits):
    expected = torch.cat([last_logits(exact, x, len(rows)) for x, rows in zip(tokens, logits, strict=True)])
    errors = (torch.cat(logits) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.isfinite().all()
    return errors.quantile(torch.tensor([0.5, 0.8]))


@pytest.mark.parametrize(
    ("settings", "happened"),
    [
        ({}, lambda plan: len(plan.generation) == len(EDGE_LENGTHS)),
        ({"max_num_tokens": 48}, lambda plan: plan.generation and any(x.start for x in plan.context)),
        (
            {"policy": Policy.MAX_UTILIZATION, "max_kv_tokens": 512, "cuda_graphs": False},
            lambda x: x.num_paused,
        ),
        ({"fusion": False}, bool),
    ],
    ids=["batched", "chunked", "preempted", "unfused"],
)
def test_logits_err_no_more_than_transformers_in_16_bits(model, settings, happened):
    checkpoint, reference = model
    tokens, logits, plans = decode_greedily(
        *build(checkpoint, **settings), random_prompts(EDGE_LENGTHS), EDGE_OUTPUTS
    )
    exact = copy.deepcopy(reference).cuda()
    rounded = type(reference).from_pretrained(checkpoint.folder, dtype=torch.bfloat16).cuda()
    theirs = [last_logits(rounded, x, len(rows)) for x, rows in zip(tokens, logits, strict=True)]
    ours, allowed = usual_errors(exact, tokens, logits), 1.5 * usual_errors(exact, tokens, theirs)
    print(f"relative errors: ours {ours}, transformers {allowed / 1.5}")
    assert ((ours <= allowed).all(), allowed[0] < 0.05, any(map(happened, plans))) == (True, True, True)


def test_fp8_errs_no_more_than_its_emulation(model):
    checkpoint, reference = model
    executor, settings = build(checkpoint, quant=Quant.FP8)
    exact, prompts = copy.deepcopy(reference).cuda(), random_prompts(EDGE_LENGTHS)
    on_cpu = CpuExecutor(checkpoint, msgspec.structs.replace(settings, dtype=Dtype.FLOAT32))
    ours, emulated = (
        usual_errors(exact, *decode_greedily(each, settings, prompts, [12] * len(prompts))[:2])[0]
        for each in (executor, on_cpu)
    )
    print(f"median relative error in fp8: ours {ours:.4f}, emulated {emulated:.4f}")
    assert 0.5 * emulated < ours < 1.4 * emulated
