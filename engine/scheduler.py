"""The in-flight batcher, with TensorRT-LLM's rules. No torch and no clock, so all executors share it."""

from collections import deque

from msgspec import Struct

from batchscope.engine.blocks import BlockPool
from batchscope.engine.capacity import admit, blocks_owed
from batchscope.engine.limits import Limits
from batchscope.engine.plan import Chunk, StepPlan
from batchscope.engine.request import FinishReason, Request, Sequence
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit


class Output(Struct, array_like=True, gc=False):
    request_id: int
    token: int
    finish_reason: FinishReason | None


class Scheduler:
    """Each `schedule` must be followed by one `complete`. Requests may be added or aborted in between."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.kv_blocks, limits.tokens_per_block)
        self._sequences: dict[int, Sequence] = {}
        self._queue: deque[Sequence] = deque()
        self._active: list[Sequence] = []  # in arrival order; at most max_batch_size

    @property
    def num_requests(self) -> int:
        return len(self._sequences)

    def add(self, request: Request) -> Sequence:
        self.limits.check(len(request.prompt), request.max_tokens)
        assert request.id not in self._sequences
        sequence = self._sequences[request.id] = Sequence(request)
        self._queue.append(sequence)
        return sequence

    def abort(self, request_id: int) -> None:
        """An unknown id is no error: the request may have finished while the abort was on its way."""
        if sequence := self._sequences.get(request_id):
            self._end(sequence)

    def schedule(self) -> StepPlan:
        self._take_in()
        admission = admit(self.limits.policy, self._active, self.pool)
        for sequence in admission.to_pause:
            self._pause(sequence)

        generation = [
            Chunk(s, s.num_computed, len(s.tokens), True) for s in admission.fitting if s.generating
        ]
        prompts = [s for s in admission.fitting if not s.generating]
        context = self._share_budget(prompts, self.limits.max_num_tokens - len(generation))
        for chunk in generation + context:
            # A prompt's first chunk takes the blocks of the whole prompt.
            self.pool.grow(chunk.sequence.blocks, len(chunk.sequence.tokens))

        if sum(chunk.yields_token for chunk in context) < len(prompts):
            stopped_by = Limit.TOKEN_BUDGET
        elif admission.stopped_by is Limit.NONE and self.num_requests > len(self._active):
            stopped_by = Limit.BATCH_SIZE
        else:
            stopped_by = admission.stopped_by
        return StepPlan(generation, context, len(admission.to_pause), self._blocks_reserved(), stopped_by)

    def complete(self, plan: StepPlan, tokens: list[int]) -> list[Output]:
        for chunk in plan.chunks:
            chunk.sequence.num_computed = chunk.end
        outputs = []
        for sequence, token in zip(plan.yielding, tokens, strict=True):
            if sequence.ended:  # aborted while the step ran
                continue
            sequence.generating = True
            finish_reason = sequence.append(token)
            outputs.append(Output(sequence.request.id, token, finish_reason))
            if finish_reason:
                self._end(sequence)
        return outputs

    def _take_in(self) -> None:
        """Fill the active list from the queue. As in TensorRT-LLM, this step ignores the KV pool."""
        self._active = [sequence for sequence in self._active if not sequence.ended]
        while self._queue and len(self._active) < self.limits.max_batch_size:
            if not (sequence := self._queue.popleft()).ended:
                self._active.append(sequence)

    def _share_budget(self, prompts: list[Sequence], budget: int) -> list[Chunk]:
        """Deal what the generating requests leave of max_num_tokens, first come first served."""
        limits = self.limits
        # Cuts fall on block boundaries, unless the whole budget is below one block and nothing could run.
        unit = limits.tokens_per_block if limits.max_num_tokens >= limits.tokens_per_block else 1
        chunks = []
        for sequence in prompts:
            remaining = len(sequence.tokens) - sequence.num_computed
            if remaining <= budget:
                size = remaining
            # A paused request's output joins its prompt, which may then outgrow any single step.
            elif limits.chunked_prefill or remaining > limits.max_num_tokens:
                size = budget - budget % unit
            else:
                break
            if size:
                start = sequence.num_computed
                chunks.append(Chunk(sequence, start, start + size, yields_token=size == remaining))
                budget -= size
            if not budget:
                break
        return chunks

    def _blocks_reserved(self) -> int:
        if self.limits.policy is Policy.MAX_UTILIZATION:
            return 0
        return sum(blocks_owed(sequence, self.pool) for sequence in self._active if sequence.blocks)

    def _pause(self, sequence: Sequence) -> None:
        """It keeps its place in the list, and recomputes its prompt and output when it next fits."""
        self.pool.release(sequence.blocks)
        sequence.num_computed = 0
        sequence.generating = False

    def _end(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.ended = True
        del self._sequences[sequence.request.id]
