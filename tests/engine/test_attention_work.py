"""The items of work cover each step's attention once, within the room that the kernels have."""

import itertools
import random

import numpy as np
import pytest

from batchscope.engine.executors.cuda_graphs import graph_layouts
from batchscope.engine.executors.cuda_inputs import HostInputs
from batchscope.engine.executors.trial_steps import trial_chunk
from batchscope.engine.kernels.attention_work import (
    MOST_SHARED_ITEMS,
    Heads,
    prompt_work,
)
from batchscope.engine.scheduling.batch import Batch
from batchscope.engine.scheduling.plan import StepPlan
from batchscope.engine.scheduling.request import Sampling

LLAMA, QWEN_FP8 = Heads(4, 2048), Heads(8, 512)


def batch_of(decodes, prompts=()):
    generation = [trial_chunk(1, context, 16, Sampling()) for context in decodes]
    return Batch.pack(StepPlan(generation, [trial_chunk(*prompt, 16, Sampling()) for prompt in prompts]), 16)


@pytest.mark.parametrize("heads", [LLAMA, QWEN_FP8])
@pytest.mark.parametrize("count", [1, 3, 63, 64, 65, 128, 300])
def test_decode_spans_tile_each_context(count, heads):
    rng = random.Random(count)
    for longest in (200, 260, 3000, 30_000):
        lengths = [rng.choice([1, longest, rng.randint(1, longest)]) for _ in range(count)]
        work = HostInputs.of(batch_of(lengths), heads).decode_work
        assert len(work) <= count + heads.extra_spans
        assert (work[2 * heads.extra_spans :, 5] == 1).all()
        assert not (work[:, 2] % 128).any() and (work[:, 2] < work[:, 3]).all()
        for row, length in enumerate(lengths):
            (items,) = np.nonzero(work[:, 0] == row)
            assert [*work[items, 2], length] == [0, *work[items, 3]]
            assert work[items, 4:6].tolist() == [[items[0], len(items)]] * len(items)


@pytest.mark.parametrize(("heads", "kv_heads"), [(LLAMA, 8), (QWEN_FP8, 4)])
@pytest.mark.parametrize("count", [4, 16, 64])
def test_long_contexts_are_split_into_enough_programs_to_fill_an_h100(count, heads, kv_heads):
    assert len(HostInputs.of(batch_of([16_384] * count), heads).decode_work) * kv_heads == 512


def test_one_long_context_is_split_and_its_neighbours_are_not():
    work = HostInputs.of(batch_of([200] * 100 + [100_000]), LLAMA).decode_work
    assert (work[:, 0] < 100).sum() == 100
    assert (work[:, 3] - work[:, 2]).max() < 2000


@pytest.mark.parametrize("group", [1, 3, 4, 128])
def test_prompt_runs_cover_each_new_token_once(group):
    batch = batch_of([9, 9], [(1, 1), (129, 129), (50, 1000)])
    work = prompt_work(batch, group)
    covered = sorted(
        (row + nth, start + nth) for row, _, start, end, *_ in work for nth in range(end - start)
    )
    assert covered == list(enumerate(batch.positions))[2:]
    assert (work[:, 3] - work[:, 2]).max() * group <= 128


@pytest.mark.parametrize(("max_requests", "max_tokens"), [(1, 1), (3, 20), (100, 512), (5000, 8192)])
def test_graphs_reach_the_largest_batch(max_requests, max_tokens):
    layouts = graph_layouts(max_requests, max_tokens, LLAMA)
    decodes = [layout.rows for layout in layouts if not layout.prompt_items]
    assert decodes == sorted(set(decodes)) and (decodes[0], decodes[-1]) == (1, max_requests)
    assert max(layout.rows for layout in layouts if layout.prompt_items) == min(max_tokens, 1024)


def sharing(*families):
    """Each is a number of decodes, the blocks that they share, and the most that one has of its own."""
    rng, ids, chunks = random.Random(0), itertools.count(), []
    for count, shared, own in families:
        prefix = list(itertools.islice(ids, shared))
        for _ in range(count):
            chunks.append(chunk := trial_chunk(1, 16 * shared + rng.randint(1, 16 * own), 16, Sampling()))
            chunk.sequence.blocks = prefix + list(itertools.islice(ids, len(chunk.sequence.blocks) - shared))
    rng.shuffle(chunks)
    return Batch.pack(StepPlan(chunks, []), 16)


@pytest.mark.parametrize("group", [1, 3, 4, 8])
@pytest.mark.parametrize(
    "families", [[(9, 2000, 1)], [(70, 100, 30), (3, 500, 2), (5, 17, 300), (20, 0, 40)], [(5, 40, 3)] * 90]
)
def test_shared_and_own_spans_tile_each_context(families, group):
    host = HostInputs.of(sharing(*families), Heads(group, 2048), shares=True)
    assert 0 < len(host.prompt_work) <= MOST_SHARED_ITEMS
    assert_each_row_reads_its_context_once(host, group)


def assert_each_row_reads_its_context_once(host, group):
    batch = host.batch
    for row, position in enumerate(batch.positions):
        own = host.decode_work[host.decode_work[:, 0] == row]
        (item, place), spans = divmod(own[0, 7], 128 // group), own[:, 8].sum()
        shared = host.prompt_work[item : item + spans]
        assert (host.sharers[shared[:, 0] + place] == row).all() and (place < shared[:, 4]).all()
        read = [
            batch.block_ids[table + token // 16]
            for _, table, start, end, *_ in (*shared, *own)
            for token in range(start, end, 16)
        ]
        table = batch.block_indptr[np.searchsorted(batch.token_indptr, row, side="right") - 1]
        assert (read, own[-1, 3]) == (list(batch.block_ids[table:][: position // 16 + 1]), position + 1)


@pytest.mark.parametrize("group", [1, 3, 4, 8, 128])
@pytest.mark.parametrize(
    "prompts", [[(64, 8256)], [(256, 2300)], [(1, 5000)], [(70, 9000), (5, 5), (33, 1000)], [(2, 1500)] * 128]
)
def test_few_tokens_after_a_long_context_are_decoded_in_a_graph(prompts, group):
    """The decodes begin with the prompts' first blocks, as after a system prompt."""
    ids = itertools.count(20)
    chunks = [trial_chunk(*sizes, 16, Sampling()) for sizes in [(1, 3000)] * 6 + prompts]
    for chunk in chunks:
        chunk.sequence.blocks = [nth if nth < 20 else next(ids) for nth in range(len(chunk.sequence.blocks))]
    host = HostInputs.of(Batch.pack(StepPlan(chunks[:6], chunks[6:]), 16), Heads(group, 2048), shares=True)
    assert_each_row_reads_its_context_once(host, group)
    layouts = graph_layouts(len(chunks), 512, Heads(group, 2048))
    room = min(layout for layout in layouts if layout.prompt_items and layout.rows >= host.layout.rows)
    assert len(host.decode_work) <= host.layout.decode_items <= room.decode_items
    assert len(host.prompt_work) <= MOST_SHARED_ITEMS


@pytest.mark.parametrize(("tokens", "group", "spans"), [(64, 4, 32), (256, 4, 64), (256, 8, 64)])
def test_a_thin_prompts_context_is_spread_evenly_over_the_card(tokens, group, spans):
    host = HostInputs.of(batch_of([], [(tokens, 32_768 + tokens)]), Heads(group, 2048), shares=True)
    sizes = host.prompt_work[:, 3] - host.prompt_work[:, 2]
    assert len(sizes) == spans and sizes.max() < 1.05 * sizes.mean()
    assert (host.decode_work[:, 3] - host.decode_work[:, 2]).max() <= 128


@pytest.mark.parametrize("families", [[(200, 0, 100)], [(3, 4000, 1)], [(8, 32, 4)]])
def test_no_prefix_is_read_apart_where_that_spares_little(families):
    assert not len(HostInputs.of(sharing(*families), LLAMA, shares=True).prompt_work)


def test_the_slots_of_the_prompts_contexts():
    chunks = [trial_chunk(*sizes, 4, Sampling()) for sizes in ((1, 3), (2, 6), (3, 3))]
    for chunk, blocks in zip(chunks, ([9], [5, 1], [2]), strict=True):
        chunk.sequence.blocks = blocks
    batch = Batch.pack(StepPlan(chunks[:1], chunks[1:]), 4)
    assert batch.prompt_context_slots().tolist() == [20, 21, 22, 23, 4, 5, 8, 9, 10]
