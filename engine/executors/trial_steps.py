"""Steps that belong to no request: to measure memory, and to compile kernels before the first request.

Every block table points at block 0, so they need no pool. A request overwrites what it reads of a block.
"""

from collections.abc import Iterator

from batchscope.engine.scheduling.plan import Chunk, StepPlan
from batchscope.engine.scheduling.request import Request, Sampling, Sequence

_COSTLIEST = Sampling(temperature=1.0, top_p=0.5)
_LAST_SIZE_CLASS = 512  # of rows: no kernel has a variant for more


def trial_chunk(new_tokens: int, context: int, tokens_per_block: int, sampling: Sampling) -> Chunk:
    sequence = Sequence(Request(0, [0] * context, 1, sampling))
    sequence.blocks = [0] * -(-context // tokens_per_block)
    return Chunk(sequence, context - new_tokens, context, yields_token=True)


def largest_step(num_tokens: int, num_requests: int, tokens_per_block: int) -> StepPlan:
    length, longer = divmod(num_tokens, num_requests)
    lengths = [length + (index < longer) for index in range(num_requests)]
    return StepPlan([], [trial_chunk(each, each, tokens_per_block, _COSTLIEST) for each in lengths])


def warm_up_steps(max_tokens: int, max_requests: int, tokens_per_block: int) -> Iterator[StepPlan]:
    """Decodes, then a prompt, in each class of sizes. The first step samples, and the others are greedy."""
    for rows in (1 << power for power in range(_LAST_SIZE_CLASS.bit_length())):
        decode = trial_chunk(1, 1, tokens_per_block, Sampling(temperature=float(rows == 1)))
        yield StepPlan([decode] * min(rows, max_requests), [])
        length = min(rows, max_tokens)
        yield StepPlan([], [trial_chunk(length, length, tokens_per_block, Sampling())])


def compiling_steps(max_tokens: int, max_requests: int, tokens_per_block: int) -> Iterator[StepPlan]:
    """torch.compile treats a size of 1 apart: one token, one prompt, and several of each."""
    for tokens, requests in ((1, 1), (2, 1), (5, 2)):
        if tokens <= max_tokens and requests <= max_requests:
            yield largest_step(tokens, requests, tokens_per_block)
