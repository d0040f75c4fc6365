"""FlashInfer's paged attention and fused kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchscope.engine.executors.batch import Ints
from batchscope.engine.executors.flashinfer_setup import flashinfer
from batchscope.engine.models.config import ModelConfig

HEAD_SIZES = (64, 128)
BACKEND = "fa2"


class FlashInferKernels:
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out: Tensor = flashinfer.rmsnorm(x, weight, eps)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        flashinfer.fused_add_rmsnorm(x, residual, weight, eps)
        return x, residual

    def rotate_(self, q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q, k, q.shape[-1], cos_sin)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        out: Tensor = flashinfer.silu_and_mul(gate_up)
        return out


@dataclass(slots=True)
class FlashInferAttention:
    """One step's attention, through a wrapper that has been planned for it. All tensors are on the device."""

    wrapper: Any
    kv_cache: list[tuple[Tensor, Tensor]]
    token_requests: Tensor
    positions: Tensor
    block_ids: Tensor
    block_indptr: Tensor
    last_block_fill: Tensor

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache = self.kv_cache[layer]
        table = self.block_ids, self.block_indptr, self.last_block_fill
        flashinfer.append_paged_kv_cache(k, v, self.token_requests, self.positions, cache, *table)
        out: Tensor = self.wrapper.run(q, cache)
        return out


def allocate_workspace(config: ModelConfig, max_graph_batch_size: int) -> Tensor:
    """Room for the partial results of split attention, which FlashInfer sizes by tiles of query rows."""
    multiprocessors = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    group = config.num_heads // config.num_kv_heads
    eager_rows = 2 * multiprocessors // config.num_kv_heads * 128
    graph_rows = max_graph_batch_size * (group + (16 if group <= 16 else 128))
    size = max(eager_rows, graph_rows) * config.num_heads * (config.head_size + 1) * 4
    return torch.zeros(size + (1 << 20), dtype=torch.uint8, device="cuda")


def pin(*arrays: Ints) -> tuple[Tensor, list[int]]:
    """Join arrays in fresh pinned memory: a reused buffer could be overwritten before its copy has run."""
    sizes = [len(array) for array in arrays]
    pinned = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=True)
    np.concatenate(arrays, out=pinned.numpy())
    return pinned, sizes
