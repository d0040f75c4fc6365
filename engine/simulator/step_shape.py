"""The sizes that set a step's cost."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from batchscope.engine.executors.graph_sizes import are_long_prompts
from batchscope.engine.plan import StepPlan
from batchscope.engine.simulator.profile import MeasuredStep


class StepShape(Struct, gc=False):
    decodes: int = 0
    decode_kv_tokens: int = 0
    reread_kv_tokens: int = 0  # the part of decode_kv_tokens that another decode reads too
    prompts: int = 0
    prompt_tokens: int = 0
    prompt_kv_tokens: int = 0
    seen_pairs: int = 0  # the sum of the prompt tokens' positions
    attended_pairs: float = 0.0  # those beyond one row for each prompt, which only reads its KV
    yields: int = 0
    graph_rows: int = 0

    @classmethod
    def of_plan(cls, plan: StepPlan) -> Self:
        shape = cls(len(plan.generation), sum([chunk.end for chunk in plan.generation]))
        shape.yields = len(plan.yielding)
        if plan.reread_kv_tokens > plan.cached_tokens and plan.generation:
            shape.reread_kv_tokens = plan.reread_kv_tokens - plan.cached_tokens
        if plan.context:
            shape._add_prompts((1, chunk.end - chunk.start, chunk.end) for chunk in plan.context)
        return shape

    @classmethod
    def of_measured(cls, step: MeasuredStep) -> Self:
        shape = cls(step.decodes, step.decodes * step.decode_context, graph_rows=step.graph_rows)
        shape.yields = step.decodes + step.requests
        if step.new_tokens == 1:
            shape.decodes += step.requests
            shape.decode_kv_tokens += step.requests * step.context
        else:
            shape._add_prompts([(step.requests, step.new_tokens, step.context)])
        shape.reread_kv_tokens = max(0, shape.decodes - step.prefixes) * step.prefix_tokens
        return shape

    @property
    def tokens(self) -> int:
        return self.decodes + self.prompt_tokens

    @property
    def rows(self) -> int:
        return self.graph_rows or self.decodes + self.prompt_tokens

    @property
    def has_long_prompts(self) -> bool:
        return self.prompts > 0 and are_long_prompts(self.seen_pairs, self.prompt_tokens)

    def _add_prompts(self, groups: Iterable[tuple[int, int, int]]) -> None:
        for count, new_tokens, context in groups:
            self.prompts += count
            self.prompt_tokens += count * new_tokens
            self.prompt_kv_tokens += count * context
            self.seen_pairs += count * new_tokens * (2 * context - new_tokens - 1) // 2
            self.attended_pairs += count * (new_tokens - 1) * (context - new_tokens / 2)
