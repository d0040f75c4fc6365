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

SEEDS = 150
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


def execute(batch, before, cache, tokens_per_block):
    """Write and read through the packed block tables, as the real executors do."""
    for slot, token in zip(batch.slots.tolist(), batch.token_ids.tolist(), strict=True):
        cache[divmod(slot, tokens_per_block)] = before[token] if token < 0 else token
    tokens = []
    for request in batch.token_indptr.searchsorted(batch.yield_rows, side="right") - 1:
        table = batch.block_ids[batch.block_indptr[request] : batch.block_indptr[request + 1]].tolist()
        places = (divmod(position, tokens_per_block) for position in range(batch.lengths[request]))
        tokens.append(next_token(cache[table[nth], place] for nth, place in places))
    return tokens


def check_step(scheduler, plan, sequences):
    limits, pool = scheduler.limits, scheduler.pool
    held = Counter(block for sequence in sequences for block in sequence.blocks)
    assert pool.holders == [held[block] for block in range(limits.kv_blocks)]
    assert pool.num_extra_holds == sum(count - 1 for count in held.values() if count)
    assert limits.prefix_cache or set(held.values()) == {1}, "a block is shared"
    assert len(held) + pool.num_free == limits.kv_blocks, "a block leaked"
    assert 1 <= len(plan.chunks) <= limits.max_batch_size
    assert len(plan.generation) + plan.context_tokens <= limits.max_num_tokens
    assert 0 <= plan.kv_blocks_reserved <= pool.num_free, "more is promised than exists"
    assert (plan.stopped_by is Limit.NONE) == (len(plan.yielding) == plan.num_active)
    if limits.policy is not Policy.MAX_UTILIZATION:
        assert plan.num_paused == 0
        assert {s for s in sequences if s.generating and s.blocks} == set(plan.yielding)
    if limits.policy is Policy.STATIC_BATCH:
        assert not (plan.generation and plan.context)
    if not limits.chunked_prefill:
        assert all(c.yields_token or len(c.sequence.tokens) > limits.max_num_tokens for c in plan.context)


def run_traffic(policy, seed, abort_rate, is_fast, seen):
    rng = random.Random(seed)
    scheduler = make_scheduler(
        policy=policy,
        prefix_cache=is_fast,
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

    def finish(plan, batch, before):
        tokens = execute(batch, before, cache, scheduler.limits.tokens_per_block)
        maybe_abort("aborted in flight")
        seen["surplus token"] += sum(sequence.request.id in finished for sequence in plan.yielding)
        for output in scheduler.complete(plan, tokens):
            assert output.request_id not in finished | aborted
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
                prompt = (other.prompt + alone(other))[: rng.randint(1, 50)] + prompt[: rng.choice([0, 3])]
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
            seen.update({plan.stopped_by: 1, "paused": plan.num_paused, "hit": plan.cached_tokens > 0})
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
        got, wanted = outputs[request.id], alone(request)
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
    wanted = [Limit.NONE, Limit.KV_BLOCKS, Limit.BATCH_SIZE, Limit.TOKEN_BUDGET, "refused"]
    wanted += {Policy.MAX_UTILIZATION: ["paused"], Policy.STATIC_BATCH: [Limit.STATIC_BATCH]}.get(policy, [])
    wanted += ["aborted between steps", "aborted in flight"] if abort_rate else []
    wanted += ["hit", "surplus token"] if is_fast else []
    wanted += ["paused in flight"] if is_fast and policy is Policy.MAX_UTILIZATION else []
    assert all(seen[event] > 20 for event in wanted), seen
