"""What the prefix cache keeps, shares and evicts."""

import pytest

from batchscope.engine.scheduling.request import Request
from batchscope.records.choices import Policy
from tests.support.scheduling import make_scheduler, sizes, step

A, B, C = (list(range(start, start + 8)) for start in (100, 200, 300))


def cached(**limits):
    return make_scheduler(**{"prefix_cache": True, "tokens_per_block": 4} | limits)


def serve(scheduler, prompt, max_tokens=1):
    """Gives the tokens that came from the cache."""
    scheduler.add(Request(0, prompt, max_tokens))
    return sum(step(scheduler).cached_tokens for _ in range(max_tokens))


@pytest.mark.parametrize(
    ("prompt", "hits"),
    [
        ([*A, 1], 8),
        (A, 4),
        ([*A[:7], 1, 1], 4),
        ([1, *A[1:], 1], 0),
        ([*A[4:], 1], 0),
        ([*B[:4], *A[4:], 1], 4),
    ],
    ids=["whole", "last-token-is-computed", "part-block", "other-start", "other-place", "other-history"],
)
def test_only_whole_blocks_with_the_same_history_hit(prompt, hits):
    scheduler = cached()
    assert serve(scheduler, A) == serve(scheduler, B) == 0
    assert serve(scheduler, prompt) == hits


def test_a_reply_serves_the_next_turn():
    scheduler = cached()
    serve(scheduler, A, max_tokens=8)  # the last token is never fed back, so its block is not full
    assert serve(scheduler, [*A, *[7] * 8, 1]) == 12


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    scheduler = cached(kv_blocks=6)  # C needs one block more than A and B leave blank
    assert [serve(scheduler, [*prompt, 1]) for prompt in (A, B, A, C, A, B)] == [0, 0, 8, 0, 8, 4]
    assert scheduler.pool.num_free == 6


def test_requests_of_one_step_share_blocks_until_the_last_ends():
    scheduler = cached(kv_blocks=20)
    for number in range(3):
        scheduler.add(Request(number, [*A, number], 1 + number))
    plan = step(scheduler)
    assert (sizes(plan.context), plan.kv_blocks_free) == ({0: 9, 1: 1, 2: 1}, 15)
    assert [step(scheduler).kv_blocks_free for _ in range(2)] == [16, 17]


def test_shared_blocks_let_more_requests_in():
    scheduler = cached(kv_blocks=6)
    for number in range(5):
        scheduler.add(Request(number, [*A, *B, number], 3))
    assert [len(step(scheduler).chunks) for _ in range(2)] == [1, 2]


def test_an_evicted_request_finds_its_own_blocks_again():
    scheduler = cached(policy=Policy.MAX_UTILIZATION, kv_blocks=4)
    scheduler.add(Request(0, A, 2))
    scheduler.add(Request(1, B, 2))
    plans = [step(scheduler) for _ in range(3)]
    assert [(plan.num_paused, plan.cached_tokens) for plan in plans] == [(0, 0), (1, 0), (0, 4)]
