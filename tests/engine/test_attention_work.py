"""The items of work cover each step's attention once, within the room that the kernels have."""

import random

import numpy as np
import pytest

from batchscope.engine.executors.cuda_graphs import graph_layouts
from batchscope.engine.executors.trial_steps import trial_chunk
from batchscope.engine.kernels.attention_work import EXTRA_SPANS, MOST_SPLIT_SPANS, decode_work, prompt_work
from batchscope.engine.scheduling.batch import Batch
from batchscope.engine.scheduling.plan import StepPlan
from batchscope.engine.scheduling.request import Sampling


def batch_of(decodes, prompts=()):
    generation = [trial_chunk(1, context, 16, Sampling()) for context in decodes]
    return Batch.pack(StepPlan(generation, [trial_chunk(*prompt, 16, Sampling()) for prompt in prompts]), 16)


@pytest.mark.parametrize("count", [1, 3, 63, 64, 65, 300])
def test_decode_spans_tile_each_context(count):
    rng = random.Random(count)
    for longest in (200, 260, 3000, 30_000):
        lengths = [rng.choice([1, longest, rng.randint(1, longest)]) for _ in range(count)]
        work = decode_work(batch_of(lengths), count)
        assert len(work) <= count + EXTRA_SPANS
        assert (work[MOST_SPLIT_SPANS:, 5] == 1).all()
        assert not (work[:, 2] % 128).any() and (work[:, 2] < work[:, 3]).all()
        for row, length in enumerate(lengths):
            (items,) = np.nonzero(work[:, 0] == row)
            assert [*work[items, 2], length] == [0, *work[items, 3]]
            assert work[items, 4:6].tolist() == [[items[0], len(items)]] * len(items)


def test_one_long_context_is_split_and_its_neighbours_are_not():
    work = decode_work(batch_of([200] * 100 + [100_000]), 101)
    assert (work[:, 0] < 100).sum() == 100
    assert (work[:, 3] - work[:, 2]).max() < 2000


@pytest.mark.parametrize("group", [1, 3, 4, 128])
def test_prompt_runs_cover_each_new_token_once(group):
    batch = batch_of([9, 9], [(1, 1), (129, 129), (50, 1000)])
    work = prompt_work(batch, 2, group)
    covered = sorted(
        (row + nth, start + nth) for row, _, start, end, *_ in work for nth in range(end - start)
    )
    assert covered == list(enumerate(batch.positions))[2:]
    assert (work[:, 3] - work[:, 2]).max() * group <= 128


@pytest.mark.parametrize(("max_requests", "max_tokens"), [(1, 1), (3, 20), (100, 512), (5000, 8192)])
def test_graphs_reach_the_largest_batch(max_requests, max_tokens):
    layouts = graph_layouts(max_requests, max_tokens, group=4)
    decodes = [layout.rows for layout in layouts if not layout.prompt_items]
    assert decodes == sorted(set(decodes)) and (decodes[0], decodes[-1]) == (1, max_requests)
    assert max(layout.rows for layout in layouts if layout.prompt_items) == min(max_tokens, 1024)
