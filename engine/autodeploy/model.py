"""A rewritten graph, with the interface that the executors know."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from batchscope.engine.autodeploy import ops
from batchscope.engine.autodeploy.graph_kernels import GraphKernels
from batchscope.engine.models.config import ModelConfig
from batchscope.engine.models.kernels import Reach


@dataclass(kw_only=True)
class GraphModel:
    config: ModelConfig
    kernels: GraphKernels
    body: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    head: Callable[[Tensor], Tensor]
    hidden_row: Tensor
    reaches: list[Reach]
    sites: dict[str, int]  # that each pass matched
    kv_scales: list[tuple[float, float]] | None = None
    is_compiled: bool = False

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Any, wanted: Tensor | None) -> Tensor:
        """The step's tokens go in as one sequence: only attention knows where each request ends."""
        is_silent = wanted is not None and not len(wanted)
        if wanted is not None and is_silent:  # kernels cannot be launched for no rows
            wanted = wanted.new_zeros(1)
        with ops.running(self.kernels, attention):
            hidden = self.body(token_ids[None], positions.long()[None], wanted)[0]
        return hidden[:0] if is_silent else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden[None])[0]
