"""TensorRT-LLM's admission rules, stepped by hand."""

import subprocess
import sys

import pytest

from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.scheduling.request import FinishReason
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit
from tests.support.scheduling import add, make_scheduler, sizes, step


def test_the_founding_incident_starves_with_most_of_the_pool_free():
    scheduler = make_scheduler(kv_blocks=40)
    for request_id in range(80):
        add(scheduler, request_id, 300, 468)  # claims 12 blocks
    step(scheduler)
    plan = step(scheduler)
    assert (len(plan.generation), plan.context, plan.stopped_by) == (3, [], Limit.KV_BLOCKS)
    assert (scheduler.pool.num_free, plan.kv_blocks_reserved) == (25, 21)


def test_a_small_request_waits_behind_one_that_does_not_fit():
    scheduler = make_scheduler(kv_blocks=10)
    for request_id, max_tokens in enumerate([300, 400, 1]):
        add(scheduler, request_id, 10, max_tokens)
    assert sizes(step(scheduler).context) == {0: 10}


def test_the_batch_cap_leaves_the_rest_queued():
    scheduler = make_scheduler(max_batch_size=2)
    for request_id in range(3):
        add(scheduler, request_id, 10, 1 + request_id)
    first, second = step(scheduler), step(scheduler)
    assert (sizes(first.context), first.stopped_by) == ({0: 10, 1: 10}, Limit.BATCH_SIZE)
    assert (sizes(second.generation), sizes(second.context), second.stopped_by) == (
        {1: 1},
        {2: 10},
        Limit.NONE,
    )


@pytest.mark.parametrize(("chunked", "expected"), [(False, {30: 300}), (True, {30: 300, 31: 128, 32: 5})])
def test_prompts_share_what_generation_leaves_of_the_budget(chunked, expected):
    scheduler = make_scheduler(max_num_tokens=512, chunked_prefill=chunked)
    for request_id in range(30):
        add(scheduler, request_id, 1, 50)
    step(scheduler)
    for request_id, prompt_tokens in ((30, 300), (31, 400), (32, 5)):
        add(scheduler, request_id, prompt_tokens, 5)
    plan = step(scheduler)
    assert (len(plan.generation), sizes(plan.context), plan.stopped_by) == (30, expected, Limit.TOKEN_BUDGET)


def test_a_first_chunk_takes_the_whole_prompts_blocks_and_yields_no_token():
    scheduler = make_scheduler(max_num_tokens=128)
    sequence = add(scheduler, 0, 300, 5)
    assert step(scheduler).yielding == []
    assert len(sequence.blocks) == 5
    assert [sizes(step(scheduler).context) for _ in range(2)] == [{0: 128}, {0: 44}]
    assert len(sequence.tokens) == 301


def test_a_budget_below_one_block_still_advances():
    scheduler = make_scheduler(max_num_tokens=10)
    add(scheduler, 0, 25, 1)
    assert [step(scheduler).context_tokens for _ in range(3)] == [10, 10, 5]


def test_max_utilization_pauses_the_newest_and_recomputes_its_output():
    scheduler = make_scheduler(policy=Policy.MAX_UTILIZATION, kv_blocks=3, tokens_per_block=4)
    sequences = [add(scheduler, request_id, 4, 3) for request_id in range(3)]
    assert len(step(scheduler).context) == 3
    plan = step(scheduler)
    assert (sizes(plan.generation), plan.num_paused, plan.stopped_by) == ({0: 1}, 2, Limit.KV_BLOCKS)
    assert sequences[2].blocks == []
    step(scheduler)
    assert sizes(step(scheduler).context) == {1: 5}


def test_an_arrival_never_evicts_an_older_request():
    scheduler = make_scheduler(policy=Policy.MAX_UTILIZATION, kv_blocks=3)
    add(scheduler, 0, 100, 10)
    step(scheduler)
    add(scheduler, 1, 100, 10)
    plan = step(scheduler)
    assert (sizes(plan.chunks), plan.num_paused) == ({0: 1}, 0)


def test_a_static_batch_drains_before_the_next_forms():
    scheduler = make_scheduler(policy=Policy.STATIC_BATCH)
    add(scheduler, 0, 10, 2)
    add(scheduler, 1, 10, 3)
    step(scheduler)
    add(scheduler, 2, 10, 1)
    plans = [step(scheduler) for _ in range(3)]
    assert [list(sizes(plan.chunks)) for plan in plans] == [[0, 1], [1], [2]]
    assert [plan.stopped_by for plan in plans] == [Limit.STATIC_BATCH, Limit.STATIC_BATCH, Limit.NONE]


@pytest.mark.parametrize(("token", "reason"), [(2, FinishReason.STOP), (3, None)])
def test_a_stop_token_ends_the_request(token, reason):
    scheduler = make_scheduler()
    add(scheduler, 0, 10, 5, stop_token_ids=frozenset([2]))
    assert scheduler.complete(scheduler.schedule(), [token])[0].finish_reason is reason


@pytest.mark.parametrize(
    ("limits", "prompt_tokens", "max_tokens", "message"),
    [
        ({"kv_blocks": 40}, 2500, 61, r"needs 2561 tokens .* pool holds 2560"),
        ({"max_seq_len": 100}, 90, 11, r"needs 101 tokens .* context holds 100"),
        ({"max_num_tokens": 64, "chunked_prefill": False}, 65, 1, r"65 tokens, and a step holds 64"),
        ({}, 0, 1, "empty"),
        ({}, 1, 0, "at least 1"),
    ],
)
def test_a_request_that_can_never_run_is_refused(limits, prompt_tokens, max_tokens, message):
    scheduler = make_scheduler(**limits)
    with pytest.raises(RequestRefused, match=message):
        add(scheduler, 0, prompt_tokens, max_tokens)
    assert scheduler.num_requests == 0


def test_the_scheduler_imports_no_torch():
    code = "import sys, batchscope.engine.scheduling.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
