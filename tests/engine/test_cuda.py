"""The CUDA executor against transformers, on small random models."""

import copy
import gc

import pytest
import torch

from batchscope.engine.executors.sampler import sample
from batchscope.engine.request import Request, Sampling, Sequence
from batchscope.errors import InputError
from batchscope.records.choices import Dtype, Policy
from batchscope.records.settings import EngineSettings
from tests.support.models import (
    LLAMA3_ROPE,
    decode_greedily,
    last_logits,
    random_prompts,
    save_random_llama,
    scheduler_for,
    worst_error,
)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]  # the first run compiles kernels

SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 3,
    "rope_parameters": LLAMA3_ROPE,
}
# Each side of a 16-token and of a 64-token boundary. Unequal outputs shrink the batch through every bucket.
EDGE_LENGTHS = [1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129]
EDGE_OUTPUTS = [70 - 5 * index for index in range(len(EDGE_LENGTHS))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return save_random_llama(folder, **SHAPE, num_attention_heads=8, num_key_value_heads=2, head_dim=128)


@pytest.fixture(autouse=True)
def release_gpu_memory():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def build(checkpoint, **settings):
    from batchscope.engine.executors.cuda import CudaExecutor

    settings = EngineSettings(
        **{"max_kv_tokens": 65_536, "max_batch_size": 32, "tokens_per_block": 16} | settings
    )
    return CudaExecutor(checkpoint, settings), settings


def assert_within_rounding(model, lengths, outputs, **settings):
    """Our error against float32 may be at most 1.5 times that of transformers in the same 16-bit type."""
    checkpoint, reference = model
    executor, settings = build(checkpoint, **settings)
    tokens, logits, plans = decode_greedily(executor, settings, random_prompts(lengths), outputs)
    exact = copy.deepcopy(reference).cuda()
    rounded = type(reference).from_pretrained(checkpoint.folder, dtype=getattr(torch, executor.dtype)).cuda()
    theirs = [
        last_logits(rounded, sequence, len(rows)) for sequence, rows in zip(tokens, logits, strict=True)
    ]
    error, allowed = worst_error(exact, tokens, logits), 1.5 * worst_error(exact, tokens, theirs)
    print(f"worst relative error: ours {error:.4f}, transformers {allowed / 1.5:.4f}")
    assert error <= allowed < 0.1
    return plans


@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize("tokens_per_block", [16, 64])
def test_logits_across_page_boundaries(llama, cuda_graphs, tokens_per_block):
    assert_within_rounding(
        llama, EDGE_LENGTHS, EDGE_OUTPUTS, cuda_graphs=cuda_graphs, tokens_per_block=tokens_per_block
    )


@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize("max_num_tokens", [8192, 512])
def test_logits_on_a_long_prompt(llama, cuda_graphs, max_num_tokens):
    plans = assert_within_rounding(
        llama, [20, 6000, 40], [40, 20, 30], cuda_graphs=cuda_graphs, max_num_tokens=max_num_tokens
    )
    assert any(plan.generation and plan.context for plan in plans) == (max_num_tokens == 512)


def test_logits_after_preemption(llama):
    plans = assert_within_rounding(
        llama, [30] * 8, [60] * 8, policy=Policy.MAX_UTILIZATION, max_kv_tokens=320
    )
    assert sum(plan.num_paused for plan in plans) > 3


def test_logits_as_the_batch_falls_from_above_the_largest_graph(llama):
    count = 540
    plans = assert_within_rounding(
        llama, [14] * count, [2 + i // 30 for i in range(count)], max_batch_size=600
    )
    assert max(len(plan.generation) for plan in plans) == count


def test_logits_in_float16(llama):
    assert_within_rounding(llama, EDGE_LENGTHS, EDGE_OUTPUTS, dtype=Dtype.FLOAT16)


def test_logits_with_the_small_default_models_heads(tmp_path):
    shape = SHAPE | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = save_random_llama(tmp_path, **shape, tie_word_embeddings=True)
    assert_within_rounding(model, EDGE_LENGTHS, EDGE_OUTPUTS)


def test_the_bound_would_catch_one_stale_graph_input(llama, monkeypatch):
    from batchscope.engine.executors.cuda_graphs import DecodeGraphs

    stage = DecodeGraphs.stage

    def stage_with_stale_fills(graphs, batch):
        batch.last_block_fill = (batch.last_block_fill - 1).clip(min=1)
        return stage(graphs, batch)

    monkeypatch.setattr(DecodeGraphs, "stage", stage_with_stale_fills)
    with pytest.raises(AssertionError):
        assert_within_rounding(llama, EDGE_LENGTHS, EDGE_OUTPUTS)


@pytest.mark.parametrize(("cuda_graphs", "expected"), [(True, [None, 8, 8, 2]), (False, [None] * 4)])
def test_decode_steps_report_the_graph_that_ran(llama, cuda_graphs, expected):
    executor, settings = build(llama[0], cuda_graphs=cuda_graphs)
    prompts, outputs = random_prompts([9] * 5), [3, 3, 3, 4, 4]
    scheduler = scheduler_for(executor, settings)
    sequences = [scheduler.add(Request(i, prompts[i], outputs[i])) for i in range(5)]
    graphs = []
    while scheduler.num_requests:
        plan = scheduler.schedule()
        result = executor.collect(executor.launch(plan))
        scheduler.complete(plan, result.tokens)
        graphs.append(result.graph_batch_size)
    assert graphs == expected
    assert [sequence.tokens for sequence in sequences] == decode_greedily(
        executor, settings, prompts, outputs
    )[0]


def test_sampling_matches_the_cpu():
    logits = torch.randn(300, 1000, generator=torch.Generator().manual_seed(0)) * 3

    def draw(device):
        kinds = [{}, {"top_k": 5}, {"top_p": 0.7}, {"temperature": 0.0}]
        settings = [Sampling(**{"temperature": 0.8, "seed": row} | kinds[row % 4]) for row in range(300)]
        return sample(logits.to(device), [Sequence(Request(0, [1], 1, one)) for one in settings]).cpu()

    assert (draw("cuda") == draw("cpu")).sum() >= 298  # a draw on a boundary may round either way


def test_the_pool_takes_its_fraction_of_what_is_left(llama):
    free_before = torch.cuda.mem_get_info()[0]
    executor, _ = build(llama[0], max_kv_tokens=0, kv_fraction=0.5, tokens_per_block=64)
    assert executor.memory.kv_blocks == executor.memory.kv_blocks_uncapped
    assert executor.memory.kv_bytes == pytest.approx(free_before / 2, rel=0.1)
    assert free_before - torch.cuda.mem_get_info()[0] >= executor.memory.kv_bytes


def test_float32_is_refused_by_name(llama):
    with pytest.raises(InputError, match="no float32 attention"):
        build(llama[0], dtype=Dtype.FLOAT32)
