"""The capacity scheduler: which active requests fit in the KV pool this step, under each policy."""

from collections import Counter
from dataclasses import dataclass, field

from batchscope.engine.blocks import BlockPool
from batchscope.engine.prefix_cache import PrefixCache
from batchscope.engine.request import Sequence
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit


@dataclass(slots=True)
class Admission:
    fitting: list[Sequence]
    stopped_by: Limit
    to_pause: list[Sequence] = field(default_factory=list)


def admit(policy: Policy, active: list[Sequence], pool: BlockPool, cache: PrefixCache) -> Admission:
    if policy is Policy.MAX_UTILIZATION:
        return _admit_for_one_step(active, pool)
    return _admit_to_completion(active, pool, cache, static=policy is Policy.STATIC_BATCH)


def blocks_owed(sequences: list[Sequence], pool: BlockPool) -> int:
    """The blocks that these requests would still take if they wrote all of their max_tokens."""
    size = pool.tokens_per_block
    return sum([-(-sequence.max_len // size) - len(sequence.blocks) for sequence in sequences])


def _admit_to_completion(
    active: list[Sequence], pool: BlockPool, cache: PrefixCache, *, static: bool
) -> Admission:
    """Admit only what can finish. The reservation is arithmetic, so reserved blocks still read as free."""
    fitting = [sequence for sequence in active if sequence.generating]
    available = pool.num_free - blocks_owed(fitting, pool)
    draining = static and bool(fitting)
    for sequence in active:
        if sequence.generating:
            continue
        available -= pool.blocks_for(sequence.max_len) - len(sequence.blocks)
        if available < 0:  # only now is a look in the cache worth its time
            available += sum(pool.holders[block] > 0 for block in cache.find(sequence))
        if available < 0:
            return Admission(fitting, Limit.KV_BLOCKS)  # smaller requests behind it wait too
        if draining:
            return Admission(fitting, Limit.STATIC_BATCH)
        fitting.append(sequence)
    return Admission(fitting, Limit.NONE)


def _admit_for_one_step(active: list[Sequence], pool: BlockPool) -> Admission:
    """Admit whatever fits now, and make room for older requests by pausing the newest."""
    available = pool.num_free
    to_pause: list[Sequence] = []
    let_go: Counter[int] = Counter()
    taken, end = 0, len(active)
    while taken < end:
        sequence = active[taken]
        needed = pool.blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        if needed <= available:
            available -= needed
            taken += 1
            continue
        victim = next((i for i in range(end - 1, taken - 1, -1) if active[i].blocks), None)
        if victim is None:
            break
        to_pause.append(active[victim])
        let_go.update(active[victim].blocks)  # a shared block is free once all its holders are paused
        available += sum(let_go[block] == pool.holders[block] for block in active[victim].blocks)
        end = victim
    return Admission(active[:taken], Limit.KV_BLOCKS if taken < len(active) else Limit.NONE, to_pause)
