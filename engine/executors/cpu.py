"""Run steps on the CPU, in plain PyTorch."""

import math
import platform
import time
from dataclasses import replace

import numpy as np
import psutil
import torch
from torch import Tensor

from batchscope.engine.executors.cpu_attention import CpuAttention
from batchscope.engine.executors.sampler import sample
from batchscope.engine.executors.trial_steps import compiling_steps
from batchscope.engine.models.checkpoint import Checkpoint
from batchscope.engine.models.config import ModelConfig
from batchscope.engine.models.kernels import Model, TorchKernels
from batchscope.engine.models.llama import Llama
from batchscope.engine.models.weights import load_llama
from batchscope.engine.scheduling.batch import Batch
from batchscope.engine.scheduling.memory import CPU_KV_FRACTION, largest_step_tokens, plan_memory
from batchscope.engine.scheduling.plan import StepPlan, StepResult
from batchscope.engine.scheduling.request import Sequence
from batchscope.records.choices import Dtype, Quant
from batchscope.records.settings import EngineSettings


def as_served(name: str, config: ModelConfig, settings: EngineSettings) -> ModelConfig:
    return replace(config, is_fp8=False)


def load_model(checkpoint: Checkpoint, settings: EngineSettings) -> Llama:
    kernels, is_fp8 = TorchKernels(checkpoint.config), settings.quant is Quant.FP8
    return load_llama(checkpoint, kernels, *placement(settings)[:2], is_fp8=is_fp8)


def placement(settings: EngineSettings) -> tuple[torch.dtype, torch.device, int]:
    """The weights' type and device, and the bytes that are free there."""
    return (
        getattr(torch, _choose_dtype(settings.dtype)),
        torch.device("cpu"),
        psutil.virtual_memory().available,
    )


class CpuExecutor:
    max_graph_batch_size = 0

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, model: Model | None = None) -> None:
        self._model = model or load_model(checkpoint, settings)
        config = checkpoint.config
        self.dtype = _choose_dtype(settings.dtype)
        self.device_name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        self._tokens_per_block = settings.tokens_per_block
        dtype = getattr(torch, self.dtype)

        host = psutil.virtual_memory()
        self._last_tokens = torch.zeros(0, dtype=torch.int64)
        weights_bytes = config.weights_bytes(dtype.itemsize, is_fp8=settings.quant is Quant.FP8)
        step_tokens = largest_step_tokens(settings, config.max_seq_len)
        self.memory = plan_memory(
            settings,
            default_fraction=CPU_KV_FRACTION,
            kv_bytes_per_token=config.kv_values_per_token * dtype.itemsize,
            total_bytes=host.total,
            free_bytes=host.available,
            weights_bytes=weights_bytes,
            # Worked out from the shape: a profiling step would add many seconds to each start.
            step_bytes=config.step_values(step_tokens, settings.max_batch_size) * dtype.itemsize,
        )
        block = settings.tokens_per_block, config.num_kv_heads, config.head_size
        shape = config.num_layers, 2, self.memory.kv_blocks, *block
        # NumPy's zeros are mapped on first touch, so an idle pool costs nothing. They must be zeros:
        # attention weighs masked slots by 0, and 0 x NaN is NaN.
        untouched = np.zeros(math.prod(shape) * dtype.itemsize, dtype=np.uint8)
        self._kv_cache = torch.from_numpy(untouched).view(dtype).view(shape)
        if self._model.is_compiled:  # now, so that no request waits for it
            for plan in compiling_steps(step_tokens, settings.max_batch_size, settings.tokens_per_block):
                self.logits(plan)

    def logits(self, plan: StepPlan) -> Tensor:
        return self._logits(Batch.pack(plan, self._tokens_per_block))

    def launch(self, plan: StepPlan) -> tuple[Batch, list[Sequence]]:
        """The host is the device here. Working now would only delay the tokens of the step before."""
        return Batch.pack(plan, self._tokens_per_block), plan.yielding

    @torch.inference_mode()
    def collect(self, step: tuple[Batch, list[Sequence]]) -> StepResult:
        (batch, yielding), start_s = step, time.perf_counter()
        self._last_tokens = sample(self._logits(batch), yielding)
        return StepResult(self._last_tokens.tolist(), (time.perf_counter() - start_s) * 1e3)

    @torch.inference_mode()
    def _logits(self, batch: Batch) -> Tensor:
        token_ids = torch.from_numpy(batch.token_ids).long()
        token_ids[token_ids < 0] = self._last_tokens[token_ids[token_ids < 0]]
        attention = CpuAttention(self._kv_cache, batch, self._model)
        positions, wanted = torch.from_numpy(batch.positions), torch.from_numpy(batch.yield_rows)
        return self._model.logits(self._model.forward(token_ids, positions, attention, wanted))


def _choose_dtype(asked: Dtype) -> Dtype:
    # Most CPUs emulate 16-bit matmuls, many times slower than they run float32.
    return Dtype.FLOAT32 if asked is Dtype.AUTO else asked
