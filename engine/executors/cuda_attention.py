"""One step's attention on the GPU: our kernels, and FlashInfer's for long prompts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchscope.engine.executors.cuda_inputs import Inputs
from batchscope.engine.executors.long_prompts import LongPrompts
from batchscope.engine.kernels.attention import SpanBuffers, attend_decodes, attend_prompts
from batchscope.engine.kernels.rope import HeadNorms, LayerCache, rotate_and_store
from batchscope.engine.kernels.rows import Product
from batchscope.engine.models.kernels import Reach

HEAD_SIZES = (64, 128)
_NO_NORMS = HeadNorms()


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
        out = torch.empty_like(queries)  # padding's rows stay unwritten: no kernel mixes one row with another
        common = queries, out, cache, inputs.block_ids, self.buffers, reach
        if self.long_prompts and layer == len(self.caches) - 1:  # nothing reads its other rows
            attend_decodes(self.long_prompts.last_tokens_work, *common)
            return out
        if self.long_prompts:
            self.long_prompts.attend(queries, out, cache)
        if len(inputs.prompt_work):  # first, since the decodes go on from their shared prefixes
            attend_prompts(inputs.prompt_work, inputs.sharers, *common)
        if len(inputs.decode_work):
            attend_decodes(inputs.decode_work, *common)
        return out
