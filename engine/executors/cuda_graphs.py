"""Decode steps replayed from CUDA graphs, one graph for each bucket of batch sizes."""

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchscope.engine.executors.batch import Batch, Ints
from batchscope.engine.executors.cuda_attention import BACKEND, FlashInferAttention, pin
from batchscope.engine.executors.flashinfer_setup import flashinfer
from batchscope.engine.models.llama import Llama

_LARGEST_BUCKET = 512  # beyond it a step is long enough to hide its launches
_INT_WORKSPACE_BYTES = 8 << 20


def bucket_sizes(max_batch_size: int) -> list[int]:
    largest = min(max_batch_size, _LARGEST_BUCKET)
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, _LARGEST_BUCKET, 32)]
    return [size for size in sizes if size < largest] + [largest]


@dataclass(slots=True)
class _Bucket:
    size: int
    wrapper: Any
    graph: torch.cuda.CUDAGraph


class DecodeGraphs:
    """A graph replays fixed addresses, so every input that depends on the batch has a static buffer.

    Rows that pad a batch up to its bucket are one-token requests in `scratch_block`, which no request owns.
    """

    def __init__(
        self,
        model: Llama,
        kv_cache: list[tuple[Tensor, Tensor]],
        workspace: Tensor,
        sizes: list[int],
        scratch_block: int,
    ) -> None:
        self._model = model
        self._kv_cache = kv_cache
        self._scratch_block = scratch_block
        self._sizes = sizes
        largest = sizes[-1]

        def ints(length: int) -> Tensor:
            return torch.zeros(length, dtype=torch.int32, device="cuda")

        self._token_ids = ints(largest)
        self._positions = ints(largest)
        self._token_requests = torch.arange(largest, dtype=torch.int32, device="cuda")
        self._block_ids = ints(scratch_block + largest)
        self._block_indptr = ints(largest + 1)
        self._last_block_fill = ints(largest)
        self._hidden = kv_cache[0][0].new_empty(largest, model.config.hidden_size)

        # One graph runs at a time, so they share their workspaces and their memory pool. The largest is
        # captured first so that the others fit in what it allocated.
        int_workspace = torch.empty(_INT_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        pool = torch.cuda.graph_pool_handle()
        self._buckets = [self._capture(size, workspace, int_workspace, pool) for size in reversed(sizes)][
            ::-1
        ]

    def size_for(self, num_requests: int) -> int | None:
        index = bisect.bisect_left(self._sizes, num_requests)
        return self._sizes[index] if index < len(self._sizes) else None

    def stage(self, batch: Batch) -> torch.cuda.CUDAGraph:
        """Load a decode batch into the static buffers, and give the graph to replay."""
        bucket = self._buckets[bisect.bisect_left(self._sizes, batch.num_requests)]
        self._load(bucket, batch)
        return bucket.graph

    def hidden(self, num_requests: int) -> Tensor:
        """The last replay's output, valid until the next."""
        return self._hidden[:num_requests]

    def _load(self, bucket: _Bucket, batch: Batch) -> None:
        padding = bucket.size - batch.num_requests

        def padded(values: Ints, filler: int | Ints) -> Ints:
            return np.concatenate([values, np.full(padding, filler, dtype=np.int32)])

        pinned, sizes = pin(
            padded(batch.token_ids, 0),
            padded(batch.positions, 0),
            padded(batch.block_ids, self._scratch_block),
            padded(batch.block_indptr, batch.block_indptr[-1] + np.arange(1, padding + 1, dtype=np.int32)),
            padded(batch.last_block_fill, 1),
        )
        token_ids, positions, block_ids, block_indptr, last_block_fill = pinned.split_with_sizes(sizes)
        self._token_ids[: bucket.size].copy_(token_ids, non_blocking=True)
        self._positions[: bucket.size].copy_(positions, non_blocking=True)
        config, keys = self._model.config, self._kv_cache[0][0]
        # This fills the other three buffers. It waits for the GPU unless the offsets and fills are on the
        # host and the block ids on the device.
        bucket.wrapper.plan(
            indptr=block_indptr,
            indices=block_ids.to("cuda", non_blocking=True),
            last_page_len=last_block_fill,
            num_qo_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_size,
            page_size=keys.shape[1],
            q_data_type=keys.dtype,
            kv_data_type=keys.dtype,
        )

    def _capture(self, size: int, workspace: Tensor, int_workspace: Tensor, pool: Any) -> _Bucket:
        block_indptr, last_block_fill = self._block_indptr[: size + 1], self._last_block_fill[:size]
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace,
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=block_indptr,
            paged_kv_indices_buffer=self._block_ids,
            paged_kv_last_page_len_buffer=last_block_fill,
            backend=BACKEND,
        )
        wrapper.reset_workspace_buffer(workspace, int_workspace)
        bucket = _Bucket(size, wrapper, torch.cuda.CUDAGraph())
        self._load(bucket, Batch.pack([], tokens_per_block=1))  # all padding
        attention = FlashInferAttention(
            wrapper,
            self._kv_cache,
            self._token_requests[:size],
            self._positions[:size],
            self._block_ids,
            block_indptr,
            last_block_fill,
        )

        def forward() -> None:
            self._hidden[:size] = self._model.forward(self._token_ids[:size], attention.positions, attention)

        forward()  # kernels load and cuBLAS picks its algorithms outside the capture
        with torch.cuda.graph(bucket.graph, pool=pool):
            forward()
        return bucket
