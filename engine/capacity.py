"""The capacity scheduler: which active requests fit in the KV pool this step, under each policy."""

from dataclasses import dataclass, field

from batchscope.engine.blocks import BlockPool
from batchscope.engine.request import Sequence
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit


@dataclass(slots=True)
class Admission:
    fitting: list[Sequence]
    stopped_by: Limit
    to_pause: list[Sequence] = field(default_factory=list)


def admit(policy: Policy, active: list[Sequence], pool: BlockPool) -> Admission:
    if policy is Policy.MAX_UTILIZATION:
        return _admit_for_one_step(active, pool)
    return _admit_to_completion(active, pool, static=policy is Policy.STATIC_BATCH)


def blocks_owed(sequence: Sequence, pool: BlockPool) -> int:
    """The blocks that a request would still take if it wrote all of its max_tokens."""
    return pool.blocks_for(sequence.max_len) - len(sequence.blocks)


def _admit_to_completion(active: list[Sequence], pool: BlockPool, *, static: bool) -> Admission:
    """Admit only what can finish. The reservation is arithmetic, so reserved blocks still read as free."""
    fitting = [sequence for sequence in active if sequence.generating]
    available = pool.num_free - sum(blocks_owed(sequence, pool) for sequence in fitting)
    draining = static and bool(fitting)
    for sequence in active:
        if sequence.generating:
            continue
        available -= blocks_owed(sequence, pool)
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
        available += len(active[victim].blocks)
        end = victim
    return Admission(active[:taken], Limit.KV_BLOCKS if taken < len(active) else Limit.NONE, to_pause)
