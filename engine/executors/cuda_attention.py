"""One step's attention on the GPU: our kernels, and FlashInfer's for long prompts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchscope.engine.executors.cuda_inputs import Inputs
from batchscope.engine.kernels.attention import SpanBuffers, attend_decodes, attend_prompts
from batchscope.engine.kernels.chain import is_hopper, multiprocessors
from batchscope.engine.kernels.rope import HeadNorms, LayerCache, rotate_and_store
from batchscope.engine.kernels.rows import Product
from batchscope.engine.models.config import ModelConfig
from batchscope.engine.models.kernels import Reach
from batchscope.engine.scheduling.batch import Batch

HEAD_SIZES = (64, 128)
_NO_NORMS = HeadNorms()


class LongPrompts:
    """FlashInfer's prefill, which is planned on the host and so runs outside graphs."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        from batchscope.engine.executors.flashinfer_setup import flashinfer  # fp8 does without it

        self._config = config
        self._dtype = dtype
        self._planned = torch.Event("cuda")
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._first_row = 0
        # Room for the partial results of split attention, which FlashInfer sizes by tiles of query rows.
        rows = 2 * multiprocessors() // config.num_kv_heads * 128
        size = rows * config.num_heads * (config.head_size + 1) * 4 + (1 << 20)
        self._wrapper: Any = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            torch.zeros(size, dtype=torch.uint8, device="cuda"),
            "HND",
            backend="fa3" if is_hopper() else "fa2",
        )

    def plan(self, batch: Batch, block_ids: Tensor, cache: LayerCache) -> None:
        """FlashInfer waits for the GPU unless offsets are on the host and block ids on the device."""
        first, page = batch.num_decodes, cache.keys.shape[2]
        self._first_row, first_block = first, int(batch.block_indptr[first])
        token_indptr, block_indptr, fills = (
            torch.from_numpy(values).pin_memory()
            for values in (
                batch.token_indptr[first:] - first,
                batch.block_indptr[first:] - first_block,
                (batch.lengths[first:] - 1) % page + 1,
            )
        )
        # FlashInfer plans through its own pinned buffer, which the last plan's copy may still be reading.
        self._planned.synchronize()
        self._wrapper.plan(
            qo_indptr=token_indptr,
            paged_kv_indptr=block_indptr,
            paged_kv_indices=block_ids[first_block:].clone(),
            paged_kv_last_page_len=fills,
            num_qo_heads=self._config.num_heads,
            num_kv_heads=self._config.num_kv_heads,
            head_dim_qk=self._config.head_size,
            page_size=page,
            causal=True,
            q_data_type=self._dtype,
            kv_data_type=cache.keys.dtype,
        )
        self._planned.record()

    def attend(self, queries: Tensor, out: Tensor, cache: LayerCache, beside: Callable[[], None]) -> None:
        """`beside` runs on a second stream: prompts are bound by arithmetic, and decodes by memory."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        self._wrapper.run(queries[self._first_row :], (cache.keys, cache.values), out=out[self._first_row :])
        with torch.cuda.stream(self._stream):
            beside()
        main.wait_stream(self._stream)


@dataclass(slots=True)
class CudaAttention:
    caches: list[LayerCache]
    reaches: list[Reach]
    buffers: SpanBuffers
    dtype: torch.dtype
    inputs: Inputs
    long_prompts: LongPrompts | None = None  # planned for this step

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.rotate_and_attend(layer, Product(torch.cat([q, k, v], dim=1).flatten(1)[None]), None)

    def rotate_and_attend(
        self, layer: int, qkv: Product, cos_sin: Tensor | None, norms: HeadNorms = _NO_NORMS
    ) -> Tensor:
        inputs, cache, reach = self.inputs, self.caches[layer], self.reaches[layer]
        queries = rotate_and_store(qkv, cache, inputs.slots, inputs.positions, cos_sin, self.dtype, norms)
        out = torch.empty_like(
            queries
        )  # rows of padding stay unwritten: no kernel mixes one row with another

        def decodes() -> None:
            if len(inputs.decode_work):
                attend_decodes(queries, out, cache, inputs.decode_work, inputs.block_ids, self.buffers, reach)

        if self.long_prompts:
            self.long_prompts.attend(queries, out, cache, beside=decodes)
            return out
        decodes()
        if len(inputs.prompt_work):
            attend_prompts(queries, out, cache, inputs.prompt_work, inputs.block_ids, reach)
        return out
