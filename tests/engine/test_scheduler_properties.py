"""Seeded random traffic against a stand-in KV cache that checks every read."""

import bisect
import random
from collections import Counter, defaultdict

import pytest

from batchscope.engine.scheduling.batch import Batch
from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.scheduling.request import Request
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit
from tests.support.scheduling import make_scheduler

SEEDS = 150
EOS = 0
UNWRITTEN = -1


def next_token(history, window):
    """Depends on all that it sees, so that any lost or foreign token changes all that follow."""
    return hash(tuple(history[-(window or 0) :])) % 23


def alone(request, window):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens, window))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


def execute(batch, before, cache, window):
    """Write and read through the packed block tables, as the real executors do."""
    tokens_per_block = batch.tokens_per_block
    for slot, token in zip(batch.slots.tolist(), batch.token_ids.tolist(), strict=True):
        cache[slot // tokens_per_block][slot % tokens_per_block] = before[token] if token < 0 else token
    token_starts, block_starts = batch.token_indptr.tolist(), batch.block_indptr.tolist()
    block_ids, lengths, tokens = batch.block_ids.tolist(), batch.lengths.tolist(), []
    for row in batch.yield_rows.tolist():
        request, history = bisect.bisect_right(token_starts, row) - 1, []
        for block in block_ids[block_starts[request] : block_starts[request + 1]]:
            history += cache[block]
        del history[lengths[request] :]
        assert len(history) == lengths[request] and UNWRITTEN not in history[-(window or 0) :]
        tokens.append(next_token(history, window))
    return tokens


def check_step(scheduler, plan, sequences):
    limits, pool = scheduler.limits, scheduler.pool
    holding, holders = [sequence for sequence in sequences if sequence.blocks], [0] * limits.kv_blocks
    for sequence in holding:
        for block in sequence.held_blocks:
            holders[block] += 1
    for chunk in plan.chunks:
        first_seen = max(0, chunk.start + 1 - (limits.window_tokens or limits.max_seq_len))
        assert chunk.sequence.num_passed == first_seen // limits.tokens_per_block
    num_held = limits.kv_blocks - holders.count(0)
    assert pool.holders == holders
    assert pool.num_extra_holds == sum(holders) - num_held
    assert limits.prefix_cache or max(holders) <= 1, "a block is shared"
    assert num_held + pool.num_free == limits.kv_blocks, "a block leaked"
    assert 1 <= len(plan.chunks) <= limits.max_batch_size
    assert len(plan.generation) + plan.context_tokens <= limits.max_num_tokens
    assert 0 <= plan.kv_blocks_reserved <= pool.num_free, "more is promised than exists"
    assert (plan.stopped_by is Limit.NONE) == (len(plan.yielding) == plan.num_active)
    if limits.policy is not Policy.MAX_UTILIZATION:
        assert plan.num_paused == 0
        assert {s for s in holding if s.generating} == set(plan.yielding)
    if limits.policy is Policy.STATIC_BATCH:
        assert not (plan.generation and plan.context)
    if not (limits.chunked_prefill or limits.window_tokens):
        assert all(c.yields_token or len(c.sequence.tokens) > limits.max_num_tokens for c in plan.context)


def run_traffic(policy, seed, abort_rate, is_fast, seen):
    rng = random.Random(seed)
    window = None if seed % 3 else rng.choice([1, 2, 5, 16, 30])
    scheduler = make_scheduler(
        policy=policy,
        prefix_cache=is_fast,
        window_tokens=window,
        kv_blocks=rng.randint(2, 40),
        tokens_per_block=rng.choice([1, 3, 4, 16]),
        max_batch_size=rng.choice([1, 2, 5, 64]),
        max_num_tokens=rng.choice([1, 3, 8, 20, 200]),
        chunked_prefill=rng.random() < 0.6,
    )
    sequences, outputs, finished, aborted = [], {}, set(), set()
    cache = defaultdict(lambda: [UNWRITTEN] * scheduler.limits.tokens_per_block)

    def maybe_abort(where):
        if sequences and rng.random() < abort_rate:
            victim = rng.choice(sequences)  # perhaps one that has ended
            if not victim.ended:
                aborted.add(victim.request.id)
                seen[where] += 1
            scheduler.abort(victim.request.id)

    def finish(plan, batch, before):
        tokens = execute(batch, before, cache, window)
        maybe_abort("aborted in flight")
        seen["surplus token"] += sum(sequence.request.id in finished for sequence in plan.yielding)
        for output in scheduler.complete(plan, tokens):
            assert output.request_id not in finished and output.request_id not in aborted
            outputs[output.request_id].append(output.token)
            if output.finish_reason:
                finished.add(output.request_id)
        return tokens

    unsent, in_flight, tokens = 30, [], []
    for _ in range(20_000):
        while unsent and rng.random() < 0.5:
            unsent -= 1
            prompt = [rng.randrange(1, 1000) for _ in range(rng.randint(1, rng.choice([4, 40])))]
            if sequences and rng.random() < 0.5:  # it begins as another does, perhaps into that one's reply
                other = rng.choice(sequences).request
                prompt = (other.prompt + alone(other, window))[: rng.randint(1, 50)] + prompt[
                    : rng.choice([0, 3])
                ]
            request = Request(unsent, prompt, rng.randint(1, 25), stop_token_ids=rng.choice([set(), {EOS}]))
            try:
                sequences.append(scheduler.add(request))
                outputs[request.id] = []
            except RequestRefused:
                seen["refused"] += 1
        maybe_abort("aborted between steps")
        if scheduler.can_schedule:
            awaited = [sequence for sequence in sequences if sequence.generating and sequence.num_in_flight]
            plan = scheduler.schedule()
            check_step(scheduler, plan, sequences)
            seen[plan.stopped_by] += 1
            seen["paused"] += plan.num_paused
            seen["outgrew the pool"] += any(x.end > scheduler.limits.kv_tokens for x in plan.chunks)
            seen["hit"] += plan.cached_tokens > 0
            seen["paused in flight"] += sum(not sequence.generating for sequence in awaited)
            in_flight.append((plan, Batch.pack(plan, scheduler.limits.tokens_per_block)))
            if is_fast and len(in_flight) == 1:
                continue
        if in_flight:
            tokens = finish(*in_flight.pop(0), tokens)
        elif not unsent:
            break

    assert finished | aborted == set(outputs), "a request never ended"
    assert scheduler.pool.num_free == scheduler.limits.kv_blocks
    for request in (sequence.request for sequence in sequences):
        got, wanted = outputs[request.id], alone(request, window)
        assert got == (wanted if request.id in finished else wanted[: len(got)])


@pytest.mark.parametrize("is_fast", [False, True], ids=["plain", "overlapped-and-cached"])
@pytest.mark.parametrize("abort_rate", [0, 0.1])
@pytest.mark.parametrize("policy", Policy)
def test_invariants_hold_under_random_traffic(policy, abort_rate, is_fast):
    seen = Counter()
    for seed in range(SEEDS):
        try:
            run_traffic(policy, seed, abort_rate, is_fast, seen)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    # The traffic must reach what the invariants are about.
    wanted = [
        Limit.NONE,
        Limit.KV_BLOCKS,
        Limit.BATCH_SIZE,
        Limit.TOKEN_BUDGET,
        "refused",
        "outgrew the pool",
    ]
    wanted += {Policy.MAX_UTILIZATION: ["paused"], Policy.STATIC_BATCH: [Limit.STATIC_BATCH]}.get(policy, [])
    wanted += ["aborted between steps", "aborted in flight"] if abort_rate else []
    wanted += ["hit", "surplus token"] if is_fast else []
    wanted += ["paused in flight"] if is_fast and policy is Policy.MAX_UTILIZATION else []
    assert all(seen[event] > 20 for event in wanted), seen
