"""The in-flight batcher, with TensorRT-LLM's rules. No torch and no clock, so all executors share it."""

from collections import deque

from msgspec import Struct

from batchscope.engine.scheduling.blocks import BlockPool
from batchscope.engine.scheduling.capacity import admit, blocks_owed
from batchscope.engine.scheduling.limits import Limits
from batchscope.engine.scheduling.plan import Chunk, StepPlan
from batchscope.engine.scheduling.prefix_cache import PrefixCache
from batchscope.engine.scheduling.request import FinishReason, Request, Sequence
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit


class Output(Struct, array_like=True, gc=False):
    request_id: int
    token: int
    finish_reason: FinishReason | None
    cached_tokens: int = 0  # of the prompt; given with the last token


class Scheduler:
    """Each `schedule` needs one `complete`, in order, and may run one step ahead of it.

    Requests may be added or aborted at any time. Blocks are reused as soon as no later step needs them,
    though a step in flight may still write them: executors run steps in order.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.kv_blocks, limits.tokens_per_block)
        self._cache = PrefixCache(self.pool, limits)
        self._sequences: dict[int, Sequence] = {}  # that need another step
        self._finishing: dict[int, Sequence] = {}  # whose last token is in flight
        self._queue: deque[Sequence] = deque()
        self._active: list[Sequence] = []  # in arrival order; at most max_batch_size
        self._has_leavers = False  # in the active list
        self._blocks_owed = 0  # to the requests that hold blocks

    @property
    def num_requests(self) -> int:
        return len(self._sequences) + len(self._finishing)

    @property
    def can_schedule(self) -> bool:
        return bool(self._sequences)

    def add(self, request: Request) -> Sequence:
        self.limits.check(len(request.prompt), request.max_tokens)
        assert request.id not in self._sequences and request.id not in self._finishing
        sequence = self._sequences[request.id] = Sequence(request)
        sequence.max_blocks = self.limits.most_blocks(sequence.max_len, len(sequence.tokens))
        self._queue.append(sequence)
        return sequence

    def abort(self, request_id: int) -> None:
        """An unknown id is no error: the request may have finished while the abort was on its way."""
        if sequence := self._sequences.get(request_id) or self._finishing.get(request_id):
            self._end(sequence)

    def schedule(self) -> StepPlan:
        self._take_in()
        if self.limits.window_tokens:
            for sequence in self._active:
                self._slide(sequence)
        admission = admit(self.limits, self._active, self.pool, self._cache, self._blocks_owed)
        for sequence in admission.to_pause:
            self._pause(sequence)

        generation, prompts, block = [], admission.prompts, self.limits.tokens_per_block
        for sequence in admission.generating:
            start = sequence.num_computed
            end = sequence.num_computed = start + 1
            if not start % block:
                self._grow(sequence, end)
            generation.append(Chunk(sequence, start, end, True))
        context, cached_tokens = self._share_budget(prompts, self.limits.max_num_tokens - len(generation))

        if sum(chunk.yields_token for chunk in context) < len(prompts):
            stopped_by = Limit.TOKEN_BUDGET
        elif admission.stopped_by is Limit.NONE and len(self._sequences) > len(self._active):
            stopped_by = Limit.BATCH_SIZE
        else:
            stopped_by = admission.stopped_by
        plan = StepPlan(
            generation,
            context,
            stopped_by,
            num_active=len(self._sequences),
            num_paused=len(admission.to_pause),
            cached_tokens=cached_tokens,
            kv_blocks_free=self.pool.num_free,
            kv_blocks_reserved=0 if self.limits.policy is Policy.MAX_UTILIZATION else self._blocks_owed,
            reread_kv_tokens=self.pool.num_extra_holds * block,
        )
        self._expect_tokens(plan.yielding)
        return plan

    def complete(self, plan: StepPlan, tokens: list[int]) -> list[Output]:
        """Each token takes the place of its sequence's oldest one in flight."""
        outputs = []
        for sequence, token in zip(plan.yielding, tokens, strict=True):
            if sequence.ended:  # it was aborted, or met its stop token, after this step was launched
                continue
            in_flight = sequence.num_in_flight
            sequence.tokens[-in_flight] = token
            sequence.num_in_flight = in_flight - 1
            if token in sequence.stop_token_ids:
                finish_reason = FinishReason.STOP
            elif in_flight == 1 and len(sequence.tokens) == sequence.max_len:
                finish_reason = FinishReason.LENGTH
            else:
                outputs.append(Output(sequence.id, token, None))
                continue
            outputs.append(Output(sequence.id, token, finish_reason, sequence.num_cached or 0))
            self._end(sequence)
        return outputs

    def steady_steps(self, plan: StepPlan) -> int:
        """How many steps after `plan`, the only one in flight, would decode its requests and end none."""
        is_settled = not (plan.context or plan.num_paused or self._has_leavers)
        if not is_settled or plan.stopped_by is Limit.TOKEN_BUDGET or plan.num_active != len(self._sequences):
            return 0
        steps = min([0 if s.stop_token_ids else s.max_len - len(s.tokens) - 1 for s in plan.yielding])
        if window := self.limits.window_tokens:  # past it, steps free blocks
            steps = min(steps, max(0, window - max(len(s.tokens) for s in plan.yielding)))
        if self.limits.policy is Policy.MAX_UTILIZATION:  # no room is held for them
            return min(steps, self.pool.num_free // len(plan.yielding) * self.limits.tokens_per_block)
        return steps

    def repeat(self, plan: StepPlan, tokens: list[list[int]]) -> None:
        """Account for steady steps, which gave each sequence these tokens. `plan` stays in flight."""
        for chunk, sequence, given in zip(plan.generation, plan.yielding, tokens, strict=True):
            sequence.tokens[-1:-1] = given
            chunk.end = sequence.num_computed = sequence.num_computed + len(given)
            chunk.start = chunk.end - 1
            self._grow(sequence, chunk.end)

    def _take_in(self) -> None:
        """Fill the active list from the queue. As in TensorRT-LLM, this step ignores the KV pool."""
        if self._has_leavers:
            for sequence in self._finishing.values():
                self._release(sequence)
            self._active = [
                sequence for sequence in self._active if self._sequences.get(sequence.id) is sequence
            ]
            self._has_leavers = False
        while self._queue and len(self._active) < self.limits.max_batch_size:
            if not (sequence := self._queue.popleft()).ended:
                self._active.append(sequence)

    def _expect_tokens(self, yielding: list[Sequence]) -> None:
        for placeholder, sequence in enumerate(yielding, -len(yielding)):
            tokens = sequence.tokens
            tokens.append(placeholder)
            sequence.num_in_flight += 1
            if len(tokens) == sequence.max_len:
                self._finishing[sequence.id] = self._sequences.pop(sequence.id)
                self._has_leavers = True

    def _share_budget(self, prompts: list[Sequence], budget: int) -> tuple[list[Chunk], int]:
        """Deal what the generating requests leave of max_num_tokens, first come first served.

        Also gives the number of tokens that came from the prefix cache.
        """
        limits = self.limits
        # Cuts fall on block boundaries, unless the whole budget is below one block and nothing could run.
        unit = limits.tokens_per_block if limits.max_num_tokens >= limits.tokens_per_block else 1
        chunks, cached_blocks = [], 0
        for sequence in prompts:
            if not budget:
                break
            found = self._cache.find(sequence)
            start = sequence.num_computed + len(found) * limits.tokens_per_block
            remaining, passed = len(sequence.tokens) - start, limits.passed_blocks(start)
            reach = min(len(sequence.tokens), (passed + sequence.max_blocks) * limits.tokens_per_block)
            room = min(budget, reach - start)
            if remaining <= room:
                size = remaining
            # A paused request's output joins its prompt, which may then outgrow any single step.
            elif limits.chunked_prefill or remaining > min(limits.max_num_tokens, reach - start):
                size = room - room % unit
            else:
                break
            if size:
                if not sequence.blocks:
                    sequence.blocks, sequence.num_passed = found[:passed], passed
                    self.pool.share(sequence.blocks, found[passed:])
                    self._blocks_owed += blocks_owed(sequence)
                self._grow(sequence, reach)  # a first chunk takes the blocks of the whole prompt, if it may
                if sequence.num_cached is None:
                    sequence.num_cached = start
                sequence.num_computed, sequence.generating = start + size, size == remaining
                self._cache.remember(sequence, start)
                chunks.append(Chunk(sequence, start, start + size, yields_token=size == remaining))
                cached_blocks += len(found)
                budget -= size
        return chunks, cached_blocks * limits.tokens_per_block

    def _grow(self, sequence: Sequence, num_tokens: int) -> None:
        held = len(sequence.blocks)
        self.pool.grow(sequence.blocks, num_tokens)
        self._blocks_owed -= len(sequence.blocks) - held

    def _slide(self, sequence: Sequence) -> None:
        """Free the blocks that its window has left, and the room that only its prompt needed."""
        if not sequence.blocks:
            return
        owed = blocks_owed(sequence)
        if (passed := self.limits.passed_blocks(sequence.num_computed)) > sequence.num_passed:
            self._cache.remember(sequence)
            self.pool.release(sequence.blocks[sequence.num_passed : passed])
            sequence.num_passed = passed
        if sequence.generating:
            sequence.max_blocks = self.limits.most_blocks(sequence.max_len, 1)
        self._blocks_owed += blocks_owed(sequence) - owed

    def _pause(self, sequence: Sequence) -> None:
        """It keeps its place in the list, and recomputes its prompt and output when it next fits."""
        self._release(sequence)
        sequence.num_computed = 0
        sequence.generating = False
        sequence.max_blocks = self.limits.most_blocks(sequence.max_len, len(sequence.tokens))

    def _end(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.ended = self._has_leavers = True
        self._sequences.pop(sequence.id, None)
        self._finishing.pop(sequence.id, None)

    def _release(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._cache.remember(sequence)  # with its reply, which a chat's next turn repeats
            self._blocks_owed -= blocks_owed(sequence)
            self.pool.release(sequence.held_blocks)
            sequence.blocks, sequence.num_passed = [], 0
