"""What passes between the scheduler and an executor."""

from dataclasses import dataclass

from batchscope.engine.request import Sequence
from batchscope.records.iteration import Limit


@dataclass(slots=True)
class Chunk:
    """Compute `sequence.tokens[start:end]`."""

    sequence: Sequence
    start: int
    end: int
    yields_token: bool  # false until a prompt's last chunk


@dataclass(slots=True)
class StepPlan:
    generation: list[Chunk]
    context: list[Chunk]
    num_paused: int
    kv_blocks_reserved: int
    stopped_by: Limit

    @property
    def chunks(self) -> list[Chunk]:
        return self.generation + self.context

    @property
    def yielding(self) -> list[Sequence]:
        """The sequences that get a token from this step, in the order of `StepResult.tokens`."""
        return [chunk.sequence for chunk in self.chunks if chunk.yields_token]

    @property
    def context_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.context)


@dataclass(slots=True)
class StepResult:
    tokens: list[int]
    graph_batch_size: int | None = None
