"""Run steps on the CPU, in plain PyTorch."""

import math
import platform

import numpy as np
import psutil
import torch
from torch import Tensor

from batchscope.engine.executors.batch import Batch
from batchscope.engine.executors.cpu_attention import CpuAttention
from batchscope.engine.executors.sampler import sample
from batchscope.engine.memory import CPU_KV_FRACTION, largest_step_tokens, plan_memory
from batchscope.engine.models.checkpoint import Checkpoint
from batchscope.engine.models.kernels import TorchKernels
from batchscope.engine.models.weights import load_llama
from batchscope.engine.plan import StepPlan, StepResult
from batchscope.records.choices import Dtype
from batchscope.records.settings import EngineSettings


class CpuExecutor:
    max_graph_batch_size = 0

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        config = checkpoint.config
        # Most CPUs emulate 16-bit matmuls, many times slower than they run float32.
        self.dtype: Dtype = Dtype.FLOAT32 if settings.dtype is Dtype.AUTO else settings.dtype
        self.device_name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        self._tokens_per_block = settings.tokens_per_block
        dtype = getattr(torch, self.dtype)

        host = psutil.virtual_memory()
        self._model = load_llama(checkpoint, TorchKernels(), dtype, torch.device("cpu"), host.available)
        weights_bytes = config.num_parameters * dtype.itemsize
        step_tokens = largest_step_tokens(settings, config.max_seq_len)
        self.memory = plan_memory(
            settings,
            default_fraction=CPU_KV_FRACTION,
            kv_bytes_per_token=config.kv_values_per_token * dtype.itemsize,
            total_bytes=host.total,
            free_bytes=host.available - weights_bytes,
            weights_bytes=weights_bytes,
            # Worked out from the shape: a profiling step would add many seconds to each start.
            step_bytes=config.step_values(step_tokens, settings.max_batch_size) * dtype.itemsize,
        )
        shape = config.kv_cache_shape(self.memory.kv_blocks, settings.tokens_per_block)
        # NumPy's zeros are mapped on first touch, so an idle pool costs nothing. They must be zeros:
        # attention weighs masked slots by 0, and 0 x NaN is NaN.
        untouched = np.zeros(math.prod(shape) * dtype.itemsize, dtype=np.uint8)
        self._kv_cache = torch.from_numpy(untouched).view(dtype).view(shape)

    @torch.inference_mode()
    def logits(self, plan: StepPlan) -> Tensor:
        batch = Batch.pack(plan.chunks, self._tokens_per_block)
        hidden = self._model.forward(
            torch.from_numpy(batch.token_ids),
            torch.from_numpy(batch.positions),
            CpuAttention(self._kv_cache, batch),
        )
        return self._model.logits(hidden[torch.from_numpy(batch.yield_rows)])

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Tensor:
        """The host is the device here, so the work is done by the time this returns."""
        return sample(self.logits(plan), plan.yielding)

    def collect(self, step: Tensor) -> StepResult:
        return StepResult(step.tolist())
