"""The capacity scheduler: which active requests fit in the KV pool this step, under each policy."""

from collections import Counter
from dataclasses import dataclass, field

from batchscope.engine.scheduling.blocks import BlockPool
from batchscope.engine.scheduling.limits import Limits
from batchscope.engine.scheduling.prefix_cache import PrefixCache
from batchscope.engine.scheduling.request import Sequence
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit


@dataclass(slots=True)
class Admission:
    generating: list[Sequence]
    prompts: list[Sequence]
    stopped_by: Limit
    to_pause: list[Sequence] = field(default_factory=list)


def admit(
    limits: Limits, active: list[Sequence], pool: BlockPool, cache: PrefixCache, owed: int
) -> Admission:
    """`owed` is the sum of `blocks_owed` over the requests that hold blocks."""
    if limits.policy is Policy.MAX_UTILIZATION:
        return _admit_for_one_step(active, pool)
    return _admit_to_completion(limits, active, pool, cache, owed)


def blocks_owed(sequence: Sequence) -> int:
    """The blocks that it would still take if it wrote all of its max_tokens."""
    return sequence.max_blocks + sequence.num_passed - len(sequence.blocks)


def _admit_to_completion(
    limits: Limits, active: list[Sequence], pool: BlockPool, cache: PrefixCache, owed: int
) -> Admission:
    """Admit only what can finish. The reservation is arithmetic, so reserved blocks still read as free."""
    generating = [sequence for sequence in active if sequence.generating]
    if len(generating) == len(active):
        return Admission(generating, [], Limit.NONE)
    waiting = [sequence for sequence in active if not sequence.generating]
    available = pool.num_free - owed + sum(blocks_owed(sequence) for sequence in waiting if sequence.blocks)
    # A window that passes a shared block frees nothing and needs another, so then sharing makes no room.
    if slides := bool(limits.window_tokens and limits.passed_blocks(max(each.max_len for each in active))):
        available -= pool.num_extra_holds
    draining = limits.policy is Policy.STATIC_BATCH and bool(generating)
    for count, sequence in enumerate(waiting):
        available -= blocks_owed(sequence)
        if available < 0 and not slides:  # only now is a look in the cache worth its time
            available += sum(pool.holders[block] > 0 for block in cache.find(sequence))
        if available < 0:
            return Admission(
                generating, waiting[:count], Limit.KV_BLOCKS
            )  # smaller requests behind it wait too
        if draining:
            return Admission(generating, [], Limit.STATIC_BATCH)
    return Admission(generating, waiting, Limit.NONE)


def _admit_for_one_step(active: list[Sequence], pool: BlockPool) -> Admission:
    """Admit whatever fits now, and make room for older requests by pausing the newest."""
    available, size = pool.num_free, pool.tokens_per_block
    to_pause: list[Sequence] = []
    let_go: Counter[int] = Counter()
    taken, end = 0, len(active)
    while taken < end:
        sequence = active[taken]
        needed = min(-(-len(sequence.tokens) // size) - len(sequence.blocks), blocks_owed(sequence))
        if needed <= available:
            available -= needed
            taken += 1
            continue
        victim = next((i for i in range(end - 1, taken - 1, -1) if active[i].blocks), None)
        if victim is None:
            break
        to_pause.append(active[victim])
        let_go.update(held := active[victim].held_blocks)  # a shared one is free once all holders are paused
        available += sum(let_go[block] == pool.holders[block] for block in held)
        end = victim
    fitting = active[:taken]
    return Admission(
        [sequence for sequence in fitting if sequence.generating],
        [sequence for sequence in fitting if not sequence.generating],
        Limit.KV_BLOCKS if taken < len(active) else Limit.NONE,
        to_pause,
    )
