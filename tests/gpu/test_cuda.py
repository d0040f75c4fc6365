"""The CUDA executor against transformers, on small random models."""

import copy
import gc
from unittest.mock import Mock

import msgspec
import pytest
import torch

from batchscope.engine.build import build_core
from batchscope.engine.clock import WallClock
from batchscope.engine.executors import cuda_inputs
from batchscope.engine.executors.cpu import CpuExecutor
from batchscope.engine.executors.sampler import sample
from batchscope.engine.scheduling.request import Request, Sampling, Sequence
from batchscope.errors import InputError
from batchscope.records.choices import Device, Dtype, Policy, Quant
from batchscope.records.settings import EngineSettings
from tests.support.models import (
    LLAMA3_ROPE,
    decode_greedily,
    last_logits,
    random_prompts,
    save_random_experts,
    save_random_llama,
    worst_error,
)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]  # the first run compiles kernels

SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 3,
    "rope_parameters": LLAMA3_ROPE,
}
SETTINGS = {"max_kv_tokens": 65_536, "max_batch_size": 32, "tokens_per_block": 16}
# Each side of a 16-token and of a 64-token boundary. Unequal outputs shrink the batch through every bucket.
EDGE_LENGTHS = [1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129]
EDGE_OUTPUTS = [70 - 5 * index for index in range(len(EDGE_LENGTHS))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return save_random_llama(folder, **SHAPE, num_attention_heads=8, num_key_value_heads=2, head_dim=128)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
    return save_random_llama(
        tmp_path_factory.mktemp("wide"), **shape, num_attention_heads=32, num_key_value_heads=8
    )


@pytest.fixture(autouse=True)
def release_gpu_memory():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def build(checkpoint, **settings):
    from batchscope.engine.executors.cuda import CudaExecutor

    settings = EngineSettings(**SETTINGS | settings)
    return CudaExecutor(checkpoint, settings), settings


def assert_within_rounding(model, lengths, outputs, **settings):
    checkpoint, reference = model
    return check_logits(*build(checkpoint, **settings), reference, checkpoint.folder, lengths, outputs)


def check_logits(executor, settings, reference, folder, lengths, outputs):
    """Our error against float32 may be at most 1.5 times that of transformers in the same 16-bit type."""
    prompts = random_prompts(lengths) if isinstance(lengths[0], int) else lengths
    tokens, logits, plans = decode_greedily(executor, settings, prompts, outputs)
    exact = copy.deepcopy(reference).cuda()
    rounded = type(reference).from_pretrained(folder, dtype=getattr(torch, executor.dtype)).cuda()
    theirs = [
        last_logits(rounded, sequence, len(rows)) for sequence, rows in zip(tokens, logits, strict=True)
    ]
    error, allowed = worst_error(exact, tokens, logits), 1.5 * worst_error(exact, tokens, theirs)
    print(f"worst relative error: ours {error:.4f}, transformers {allowed / 1.5:.4f}")
    assert error <= allowed < 0.1
    return plans


@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize("tokens_per_block", [16, 32, 64])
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


def test_logits_after_prefix_hits(llama):
    shared, *tails = random_prompts([200, 1, 8, 40])
    plans = assert_within_rounding(llama, [shared + tail for tail in tails], [20] * 3)
    assert plans[0].cached_tokens == 2 * 192


def test_logits_where_a_shared_prefix_is_read_once(llama, monkeypatch):
    """In graphs, and beside a long prompt."""
    runs, shared_work = [], cuda_inputs.shared_work
    monkeypatch.setattr(cuda_inputs, "shared_work", lambda *args: runs.append(shared_work(*args)) or runs[-1])
    shared, other, *tails = random_prompts([3000, 7000, *range(1, 300, 21)])
    prompts = [*(shared + tail for tail in tails), other]
    assert_within_rounding(llama, prompts, [6] * len(prompts), max_num_tokens=2048)
    assert sum(len(run.sharers) == len(tails) for run in runs) > 2


@pytest.mark.parametrize("settings", [{}, {"cuda_graphs": False}, {"max_batch_size": 2}], ids=str)
def test_logits_of_few_tokens_after_a_long_context(llama, settings):
    plans = assert_within_rounding(llama, [40, 3000, 1400], [40, 5, 5], max_num_tokens=200, **settings)
    assert sum(chunk.start > 1024 for plan in plans if plan.generation for chunk in plan.context) > 8


def test_logits_with_a_window_in_a_pool_that_holds_no_whole_context(tmp_path):
    shape = {"hidden_size": 512, "head_dim": 128, "num_local_experts": 3, "sliding_window": 100}
    checkpoint, reference = save_random_experts(tmp_path, "mixtral", **shape)
    executor, settings = build(checkpoint, max_kv_tokens=512, max_num_tokens=128)
    tokens, logits, _ = decode_greedily(executor, settings, random_prompts([900, 700]), [40, 70], 100)
    assert worst_error(reference.cuda(), tokens, logits) < 0.05


def test_logits_without_fusion(llama):
    assert_within_rounding(llama, EDGE_LENGTHS, EDGE_OUTPUTS, fusion=False)


def test_logits_on_the_path_of_other_gpus_than_hopper(llama, monkeypatch, request):
    from batchscope.engine.kernels.chain import is_hopper

    is_hopper.cache_clear()
    request.addfinalizer(is_hopper.cache_clear)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
        assert not is_hopper()
    assert_within_rounding(llama, [*EDGE_LENGTHS, 3000], [*EDGE_OUTPUTS, 3])


def test_logits_at_the_presets_width_as_a_full_batch_drains(wide):
    """The matmul kernels serve such shapes alone."""
    batches = [1000, 500, 250, 128, 100, 50, 24, 9, 1]
    outputs = [1 + sum(index < batch for batch in batches) for index in range(1000)]
    plans = assert_within_rounding(wide, [8] * 1000, outputs, max_batch_size=1000)
    assert [len(plan.generation) for plan in plans] == [0, *batches]


@pytest.mark.parametrize(("model", "outputs"), [("llama", EDGE_OUTPUTS), ("wide", [3] * len(EDGE_LENGTHS))])
def test_fp8_errs_no_more_than_its_emulation(request, model, outputs):
    assert_like_its_emulation(request.getfixturevalue(model), EDGE_LENGTHS, outputs)


@pytest.mark.parametrize(("room_tokens", "longest_copy"), [(65_536, 6000), (0, 0)])
def test_a_long_prompt_in_fp8_is_copied_out_if_there_is_room(llama, monkeypatch, room_tokens, longest_copy):
    from batchscope.engine.executors import long_prompts

    monkeypatch.setattr(long_prompts, "_COPY_BYTES", room_tokens * 1024)
    monkeypatch.setattr(long_prompts, "gather", gather := Mock(wraps=long_prompts.gather))
    assert_like_its_emulation(llama, [*EDGE_LENGTHS, 6000], [*EDGE_OUTPUTS, 8], max_num_tokens=2560)
    copied = {len(call.args[1]) for call in gather.call_args_list}
    assert longest_copy in (copied or {0})


def assert_like_its_emulation(model, lengths, outputs, **settings):
    checkpoint, reference = model
    executor, settings = build(checkpoint, quant=Quant.FP8, **settings)
    exact, prompts = copy.deepcopy(reference).cuda(), random_prompts(lengths)
    ours, emulated = (
        worst_error(exact, *decode_greedily(each, settings, prompts, outputs)[:2])
        for each in (
            executor,
            CpuExecutor(checkpoint, msgspec.structs.replace(settings, dtype=Dtype.FLOAT32)),
        )
    )
    print(f"worst relative error in fp8: ours {ours:.4f}, emulated {emulated:.4f}")
    assert 0.5 * emulated < ours < 1.25 * emulated
    assert executor.memory.kv_bytes == settings.max_kv_tokens * checkpoint.config.kv_values_per_token


def test_logits_in_float16(llama):
    assert_within_rounding(llama, [*EDGE_LENGTHS, 3000], [*EDGE_OUTPUTS, 3], dtype=Dtype.FLOAT16)


def test_logits_with_the_small_default_models_heads(tmp_path):
    shape = SHAPE | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = save_random_llama(tmp_path, **shape, tie_word_embeddings=True)
    assert_within_rounding(model, [*EDGE_LENGTHS, 3000], [*EDGE_OUTPUTS, 3])


def test_the_bound_would_catch_one_stale_graph_input(llama, monkeypatch):
    from batchscope.engine.executors.cuda_graphs import Graphs

    replay = Graphs.replay

    def replay_with_stale_lengths(graphs, graph, inputs):
        inputs.decode_work[:, 3] -= 1
        return replay(graphs, graph, inputs)

    monkeypatch.setattr(Graphs, "replay", replay_with_stale_lengths)
    with pytest.raises(AssertionError):
        assert_within_rounding(llama, EDGE_LENGTHS, EDGE_OUTPUTS)


def run_core(checkpoint, requests, **settings):
    settings = EngineSettings(**SETTINGS | settings, device=Device.CUDA, model=str(checkpoint.folder))
    core, _ = build_core(settings, WallClock(), lambda _: None)
    sequences, steps = [core.scheduler.add(request) for request in requests], []
    while core.busy:
        steps.append(core.step().iteration)
    return [sequence.tokens for sequence in sequences], steps


def test_steps_report_their_graph_and_its_padding(llama):
    prompts = random_prompts([1500, 9, 9, 9, 9])
    requests = [Request(i, prompts[i], length) for i, length in enumerate([3, 3, 3, 4, 4])]
    _, steps = run_core(llama[0], requests, max_num_tokens=1200)
    assert [(step.graph_batch_size, step.graph_padding) for step in steps] == [
        (None, 0),
        (352, 16),
        (8, 3),
        (8, 3),
        (2, 0),
    ]


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_overlap_changes_no_token(llama, cuda_graphs):
    """Both runs have the same steps, so they round alike."""
    requests = [
        Request(i, prompt, 30 + 3 * i, Sampling(temperature=i % 3, top_k=i % 2 * 20, seed=i))
        for i, prompt in enumerate(random_prompts([*EDGE_LENGTHS, 700, 3000] * 3))
    ]
    overlapped, in_turn = (
        run_core(llama[0], requests, overlap=overlap, cuda_graphs=cuda_graphs, max_num_tokens=2048)[0]
        for overlap in (True, False)
    )
    assert overlapped == in_turn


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
