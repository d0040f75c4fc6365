"""Attention for long prompts: FlashInfer's prefill, which is planned on the host, outside graphs.

cuDNN's is faster up to 2,048 tokens, but it is built anew for each shape, and 6% slower at 8,192.
It fills every multiprocessor, so decodes gain nothing from a second stream beside it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchscope.engine.executors.graph_sizes import are_long_prompts
from batchscope.engine.kernels.attention_work import last_tokens_work
from batchscope.engine.kernels.chain import is_hopper, multiprocessors
from batchscope.engine.kernels.gather import gather
from batchscope.engine.kernels.rope import LayerCache
from batchscope.engine.models.config import ModelConfig
from batchscope.engine.scheduling.batch import Batch, Ints

# Hopper's copy engine cannot follow pages, so contexts that are read often enough are first copied out.
# Those in fp8 always are, and are widened on the way.
_LEAST_READS = 512  # of each token of context, on average
_COPY_BYTES = 256 << 20


class LongPrompts:
    def __init__(self, config: ModelConfig, dtype: torch.dtype, extra_spans: int, *, is_fp8: bool) -> None:
        from batchscope.engine.executors.flashinfer_setup import flashinfer  # sliding windows do without it

        self._extra_spans, self._is_fp8 = extra_spans, is_fp8
        heads, kv_heads, head_size = config.num_heads, config.num_kv_heads, config.head_size
        self._shape = {
            "num_qo_heads": heads,
            "num_kv_heads": kv_heads,
            "head_dim_qk": head_size,
            "causal": True,
            "q_data_type": dtype,
            "kv_data_type": dtype,
        }
        self._planned = torch.Event("cuda")
        self._first_row = 0
        self._slots: Tensor | None = None  # of the contexts to copy
        self.last_tokens_work = torch.zeros(0)
        # Room for the partial results of split attention, which FlashInfer sizes by tiles of query rows.
        rows = 2 * multiprocessors() // kv_heads * 128
        room = torch.zeros(rows * heads * (head_size + 1) * 4 + (1 << 20), dtype=torch.uint8, device="cuda")
        backend = "fa3" if is_hopper() else "fa2"
        self._paged: Any = flashinfer.BatchPrefillWithPagedKVCacheWrapper(room, "HND", backend=backend)
        self._packed: Any = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(room, "NHD", backend=backend)
        tokens = is_hopper() * _COPY_BYTES // (2 * kv_heads * head_size * dtype.itemsize)
        self._copies = torch.zeros(2, tokens, kv_heads, head_size, dtype=dtype, device="cuda")

    def takes(self, batch: Batch) -> bool:
        is_long = are_long_prompts(batch.prompt_pairs, batch.prompt_tokens, is_fp8=self._is_fp8)
        return is_long and self.can_read(batch)

    def can_read(self, batch: Batch) -> bool:
        return not self._is_fp8 or self._copies_out(batch)

    def _copies_out(self, batch: Batch) -> bool:
        tokens = int(batch.lengths[batch.num_decodes :].sum())
        is_worthwhile = self._is_fp8 or tokens * _LEAST_READS <= batch.prompt_pairs
        return is_worthwhile and tokens <= self._copies.shape[1]

    def plan(self, batch: Batch, block_ids: Tensor) -> None:
        """FlashInfer waits for the GPU unless offsets are on the host and block ids on the device."""
        first = self._first_row = batch.num_decodes
        lengths, token_indptr = batch.lengths[first:], _pinned(batch.token_indptr[first:] - first)
        work = last_tokens_work(batch, self._extra_spans)
        self.last_tokens_work = _pinned(work).to("cuda", non_blocking=True)
        # FlashInfer plans through its own pinned buffer, which the last plan's copy may still be reading.
        self._planned.synchronize()
        if self._copies_out(batch):
            self._slots = _pinned(batch.prompt_context_slots()).to("cuda", non_blocking=True)
            self._packed.plan(token_indptr, _pinned(np.append(0, lengths.cumsum())), **self._shape)
        else:
            self._slots, first_block = None, int(batch.block_indptr[first])
            self._paged.plan(
                token_indptr,
                _pinned(batch.block_indptr[first:] - first_block),
                block_ids[first_block:].clone(),
                _pinned((lengths - 1) % batch.tokens_per_block + 1),
                page_size=batch.tokens_per_block,
                **self._shape,
            )
        self._planned.record()

    def attend(self, queries: Tensor, out: Tensor, cache: LayerCache) -> None:
        queries, out = queries[self._first_row :], out[self._first_row :]
        if self._slots is None:
            self._paged.run(queries, (cache.keys, cache.values), out=out)
        else:
            self._packed.run(queries, *gather(cache, self._slots, self._copies), out=out)


def _pinned(values: Ints) -> Tensor:
    return torch.from_numpy(values.astype(np.int32)).pin_memory()
