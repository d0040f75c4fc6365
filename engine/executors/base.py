"""The boundary between scheduling and running a step."""

from typing import Protocol, TypeVar

from batchscope.engine.scheduling.plan import StepPlan, StepResult
from batchscope.records.choices import Dtype
from batchscope.records.iteration import MemoryBudget

Pending = TypeVar("Pending")


class Executor(Protocol[Pending]):
    device_name: str
    dtype: Dtype
    memory: MemoryBudget
    max_graph_batch_size: int

    def launch(self, plan: StepPlan) -> Pending:
        """Start the step, after the one before. The plan's sequences may change once this returns.

        A negative token id is an index among the tokens of the step launched before.
        """

    def collect(self, step: Pending) -> StepResult:
        """Wait for the oldest step's tokens: the only call that waits for the device to finish."""
