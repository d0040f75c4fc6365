"""Seeded random traffic against a stand-in KV cache that checks every read."""

import random
from collections import Counter

import pytest

from batchscope.engine.executors.batch import Batch
from batchscope.engine.limits import RequestRefused
from batchscope.engine.request import Request
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit
from tests.support.scheduling import make_scheduler

SEEDS = 400
EOS = 0


def next_token(history):
    """Depends on the whole history, so that any lost or foreign token changes all that follow."""
    return hash(tuple(history)) % 23


def alone(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


def execute(plan, cache, tokens_per_block):
    """Write and read through the packed block tables, as the real executors do."""
    batch = Batch.pack(plan.chunks, tokens_per_block)

    def slot(request, position):
        return batch.block_ids[
            batch.block_indptr[request] + position // tokens_per_block
        ], position % tokens_per_block

    for request, position, token in zip(batch.token_requests, batch.positions, batch.token_ids, strict=True):
        cache[slot(request, position)] = int(token)
    tokens = []
    for request in batch.token_requests[batch.yield_rows]:
        blocks = batch.block_indptr[request + 1] - batch.block_indptr[request]
        length = (blocks - 1) * tokens_per_block + batch.last_block_fill[request]
        tokens.append(next_token(cache[slot(request, position)] for position in range(length)))
    return tokens


def check_step(scheduler, plan, sequences):
    limits, pool = scheduler.limits, scheduler.pool
    held = [block for sequence in sequences for block in sequence.blocks]
    assert len(held) == len(set(held)), "a block is shared"
    assert len(held) + pool.num_free == limits.kv_blocks, "a block leaked"
    assert all(0 <= block < limits.kv_blocks for block in held)
    assert 1 <= len(plan.chunks) <= limits.max_batch_size
    assert len(plan.generation) + plan.context_tokens <= limits.max_num_tokens
    assert 0 <= plan.kv_blocks_reserved <= pool.num_free, "more is promised than exists"
    assert (plan.stopped_by is Limit.NONE) == (len(plan.yielding) == scheduler.num_requests)
    if limits.policy is not Policy.MAX_UTILIZATION:
        assert plan.num_paused == 0
        assert len(plan.generation) == sum(s.generating and not s.ended for s in sequences)
    if limits.policy is Policy.STATIC_BATCH:
        assert not (plan.generation and plan.context)
    if not limits.chunked_prefill:
        assert all(c.yields_token or len(c.sequence.tokens) > limits.max_num_tokens for c in plan.context)


def run_traffic(policy, seed, abort_rate, seen):
    rng = random.Random(seed)
    scheduler = make_scheduler(
        policy=policy,
        kv_blocks=rng.randint(2, 40),
        tokens_per_block=rng.choice([1, 3, 4, 16]),
        max_batch_size=rng.choice([1, 2, 5, 64]),
        max_num_tokens=rng.choice([1, 3, 8, 20, 200]),
        chunked_prefill=rng.random() < 0.6,
    )
    sequences, outputs, finished, aborted, cache = [], {}, set(), set(), {}

    def maybe_abort(where):
        if sequences and rng.random() < abort_rate:
            victim = rng.choice(sequences)  # perhaps one that has ended
            if not victim.ended:
                aborted.add(victim.request.id)
                seen[where] += 1
            scheduler.abort(victim.request.id)

    unsent = 30
    for _ in range(20_000):
        while unsent and rng.random() < 0.5:
            unsent -= 1
            prompt = [rng.randrange(1, 1000) for _ in range(rng.randint(1, rng.choice([4, 40])))]
            request = Request(unsent, prompt, rng.randint(1, 25), stop_token_ids=rng.choice([set(), {EOS}]))
            try:
                sequences.append(scheduler.add(request))
                outputs[request.id] = []
            except RequestRefused:
                seen["refused"] += 1
        maybe_abort("aborted between steps")
        if not scheduler.num_requests:
            if not unsent:
                break
            continue
        plan = scheduler.schedule()
        check_step(scheduler, plan, sequences)
        seen.update({plan.stopped_by: 1, "paused": plan.num_paused})
        tokens = execute(plan, cache, scheduler.limits.tokens_per_block)
        maybe_abort("aborted in flight")
        for output in scheduler.complete(plan, tokens):
            assert output.request_id not in finished | aborted
            outputs[output.request_id].append(output.token)
            if output.finish_reason:
                finished.add(output.request_id)

    assert finished | aborted == set(outputs), "a request never ended"
    assert scheduler.pool.num_free == scheduler.limits.kv_blocks
    for request in (sequence.request for sequence in sequences):
        got, wanted = outputs[request.id], alone(request)
        assert got == (wanted if request.id in finished else wanted[: len(got)])


@pytest.mark.parametrize("abort_rate", [0, 0.1])
@pytest.mark.parametrize("policy", Policy)
def test_invariants_hold_under_random_traffic(policy, abort_rate):
    seen = Counter()
    for seed in range(SEEDS):
        try:
            run_traffic(policy, seed, abort_rate, seen)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    # The traffic must reach what the invariants are about.
    wanted = [Limit.NONE, Limit.KV_BLOCKS, Limit.BATCH_SIZE, Limit.TOKEN_BUDGET, "refused"]
    wanted += {Policy.MAX_UTILIZATION: ["paused"], Policy.STATIC_BATCH: [Limit.STATIC_BATCH]}.get(policy, [])
    wanted += ["aborted between steps", "aborted in flight"] if abort_rate else []
    assert all(seen[event] > 50 for event in wanted), seen
