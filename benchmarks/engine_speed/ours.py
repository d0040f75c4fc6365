"""Run batches through our engine, in this process."""

from typing import Any
from unittest.mock import patch

import torch
from msgspec import structs

from batchscope.engine.build import LoadedModel
from batchscope.engine.core import EngineCore
from batchscope.engine.scheduling.request import Request
from batchscope.records.settings import EngineSettings
from batchscope.runtime import old_objects_frozen
from batchscope.workflows.in_process import InProcessLoad


def tokens_per_s(core: EngineCore, prompts: list[list[int]], osl: int, clients: int = 0) -> float:
    core.scheduler.pool.forget()
    requests = (Request(number, prompt, osl) for number, prompt in enumerate(prompts))
    load = InProcessLoad(core, requests, clients or len(prompts))
    with old_objects_frozen():
        start_s = core.clock.now_s()
        list(load.steps())
        return sum(len(each.times_s) for each in load.sent) / (core.clock.now_s() - start_s)


def experts_of_a_step(
    model: LoadedModel, settings: EngineSettings, prompts: list[list[int]], osl: int
) -> float:
    """How many of a layer's experts a step of all the requests' decodes reads, on average."""
    from batchscope.engine.executors import cuda_kernels
    from batchscope.engine.kernels.routing import Routes, choose_experts

    core, counts = model.build(structs.replace(settings, cuda_graphs=False)), []

    def counting(logits: torch.Tensor, *rest: Any) -> Routes:
        routes = choose_experts(logits, *rest)
        if len(logits) == len(prompts):
            counts.append(routes.counts.count_nonzero())
        return routes

    with patch.object(cuda_kernels, "choose_experts", counting):
        tokens_per_s(core, prompts, osl)
    return torch.stack(counts).float().mean().item()
