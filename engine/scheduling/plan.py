"""What passes between the scheduler and an executor."""

from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import Struct

from batchscope.engine.scheduling.request import Sequence
from batchscope.records.iteration import Limit

_SEQUENCE = attrgetter("sequence")


class Chunk(Struct, gc=False):
    """Compute `sequence.tokens[start:end]`."""

    sequence: Sequence
    start: int
    end: int
    yields_token: bool  # false until a prompt's last chunk


@dataclass(slots=True)
class StepPlan:
    generation: list[Chunk]
    context: list[Chunk]
    stopped_by: Limit = Limit.NONE
    num_active: int = 0  # scheduled or not
    num_paused: int = 0
    cached_tokens: int = 0  # that the prefix cache spared this step's prompts
    kv_blocks_free: int = 0
    kv_blocks_reserved: int = 0
    reread_kv_tokens: int = 0  # those of shared blocks, once for each holder after the first
    # The sequences that get a token from this step, in the order of `StepResult.tokens`.
    yielding: list[Sequence] = field(init=False)

    def __post_init__(self) -> None:
        self.yielding = [*map(_SEQUENCE, self.generation)]
        self.yielding += [chunk.sequence for chunk in self.context if chunk.yields_token]

    @property
    def chunks(self) -> list[Chunk]:
        return self.generation + self.context

    @property
    def context_tokens(self) -> int:
        return sum([chunk.end - chunk.start for chunk in self.context])


@dataclass(slots=True)
class StepResult:
    tokens: list[int]
    device_ms: float
    graph_rows: int | None = None  # of the CUDA graph that ran, padding included
