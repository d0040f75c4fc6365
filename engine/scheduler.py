"""The in-flight batcher, with TensorRT-LLM's rules. No torch and no clock, so all executors share it."""

from collections import deque

from msgspec import Struct

from batchscope.engine.blocks import BlockPool
from batchscope.engine.capacity import admit, blocks_owed
from batchscope.engine.limits import Limits
from batchscope.engine.plan import Chunk, StepPlan
from batchscope.engine.prefix_cache import PrefixCache
from batchscope.engine.request import FinishReason, Request, Sequence
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit


class Output(Struct, array_like=True, gc=False):
    request_id: int
    token: int
    finish_reason: FinishReason | None


class Scheduler:
    """Each `schedule` needs one `complete`, in order, and may run one step ahead of it.

    Requests may be added or aborted at any time. Blocks are reused as soon as no later step needs them,
    though a step in flight may still write them: executors run steps in order.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.kv_blocks, limits.tokens_per_block)
        self._cache = PrefixCache(self.pool, enabled=limits.prefix_cache)
        self._sequences: dict[int, Sequence] = {}  # that need another step
        self._finishing: dict[int, Sequence] = {}  # whose last token is in flight
        self._queue: deque[Sequence] = deque()
        self._active: list[Sequence] = []  # in arrival order; at most max_batch_size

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
        self._queue.append(sequence)
        return sequence

    def abort(self, request_id: int) -> None:
        """An unknown id is no error: the request may have finished while the abort was on its way."""
        if sequence := self._sequences.get(request_id) or self._finishing.get(request_id):
            self._end(sequence)

    def schedule(self) -> StepPlan:
        self._take_in()
        admission = admit(self.limits.policy, self._active, self.pool, self._cache)
        for sequence in admission.to_pause:
            self._pause(sequence)

        generation, prompts = [], []
        for sequence in admission.fitting:
            if sequence.generating:
                start = sequence.num_computed
                sequence.num_computed += 1
                if not start % self.limits.tokens_per_block:
                    self.pool.grow(sequence.blocks, start + 1)
                generation.append(Chunk(sequence, start, start + 1, True))
            else:
                prompts.append(sequence)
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
            kv_blocks_reserved=self._blocks_reserved(),
        )
        self._expect_tokens(plan.yielding)
        return plan

    def complete(self, plan: StepPlan, tokens: list[int]) -> list[Output]:
        outputs = []
        for sequence, token in zip(plan.yielding, tokens, strict=True):
            if sequence.ended:  # it was aborted, or met its stop token, after this step was launched
                continue
            finish_reason = sequence.receive(token)
            outputs.append(Output(sequence.request.id, token, finish_reason))
            if finish_reason:
                self._end(sequence)
        return outputs

    def _take_in(self) -> None:
        """Fill the active list from the queue. As in TensorRT-LLM, this step ignores the KV pool."""
        for sequence in self._finishing.values():
            self._release(sequence)
        self._active = [s for s in self._active if not s.ended and len(s.tokens) < s.max_len]
        while self._queue and len(self._active) < self.limits.max_batch_size:
            if not (sequence := self._queue.popleft()).ended:
                self._active.append(sequence)

    def _expect_tokens(self, yielding: list[Sequence]) -> None:
        for placeholder, sequence in enumerate(yielding, -len(yielding)):
            sequence.tokens.append(placeholder)
            sequence.num_in_flight += 1
            sequence.generating = True
            if len(sequence.tokens) == sequence.max_len:
                self._finishing[sequence.request.id] = self._sequences.pop(sequence.request.id)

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
            remaining = len(sequence.tokens) - start
            if remaining <= budget:
                size = remaining
            # A paused request's output joins its prompt, which may then outgrow any single step.
            elif limits.chunked_prefill or remaining > limits.max_num_tokens:
                size = budget - budget % unit
            else:
                break
            if size:
                # A prompt's first chunk takes the blocks of the whole prompt.
                self.pool.share(sequence.blocks, found)
                self.pool.grow(sequence.blocks, len(sequence.tokens))
                sequence.num_computed = start + size
                self._cache.remember(sequence, start)
                chunks.append(Chunk(sequence, start, start + size, yields_token=size == remaining))
                cached_blocks += len(found)
                budget -= size
        return chunks, cached_blocks * limits.tokens_per_block

    def _blocks_reserved(self) -> int:
        if self.limits.policy is Policy.MAX_UTILIZATION:
            return 0
        return blocks_owed([sequence for sequence in self._active if sequence.blocks], self.pool)

    def _pause(self, sequence: Sequence) -> None:
        """It keeps its place in the list, and recomputes its prompt and output when it next fits."""
        self._release(sequence)
        sequence.num_computed = 0
        sequence.generating = False

    def _end(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.ended = True
        self._sequences.pop(sequence.request.id, None)
        self._finishing.pop(sequence.request.id, None)

    def _release(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._cache.remember(sequence)  # with its reply, which a chat's next turn repeats
            self.pool.release(sequence.blocks)
