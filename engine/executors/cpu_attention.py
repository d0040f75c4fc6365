"""Paged attention in plain PyTorch."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from batchscope.engine.models.fp8 import to_fp8
from batchscope.engine.models.kernels import Model
from batchscope.engine.scheduling.batch import Batch


@dataclass(slots=True)
class _Group:
    """Requests that attend in one call: the same number of new tokens, and contexts of like length."""

    rows: Tensor  # [requests, new tokens], into the step's tokens
    blocks: Tensor  # [requests, blocks], padded by repeating each request's last block
    visible: dict[int, Tensor]  # by window: [requests, 1, new tokens, blocks x tokens_per_block]


class CpuAttention:
    """One step's attention. The index arithmetic is done once and serves every layer."""

    def __init__(self, kv_cache: Tensor, batch: Batch, model: Model) -> None:
        self._kv_cache = kv_cache
        self._kv_scales, self._reaches = model.kv_scales, model.reaches
        self._slots = torch.from_numpy(batch.slots).long()
        tokens_per_block = kv_cache.shape[3]

        num_tokens, num_blocks = np.diff(batch.token_indptr), np.diff(batch.block_indptr)
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for request, (tokens, blocks) in enumerate(
            zip(num_tokens.tolist(), num_blocks.tolist(), strict=True)
        ):
            alike[tokens, blocks.bit_length()].append(request)  # so padding never doubles a context
        self._groups, by_window = [], {reach.window: reach for reach in self._reaches}
        for (tokens, _), requests in alike.items():
            rows = batch.token_indptr[requests, None] + np.arange(tokens)
            width = num_blocks[requests].max()
            nth_block = np.minimum(np.arange(width), num_blocks[requests, None] - 1)
            table = batch.block_ids[batch.block_indptr[requests, None] + nth_block]
            positions = (
                torch.from_numpy(batch.positions[rows])[:, None, :, None],
                torch.arange(width * tokens_per_block),
            )
            visible = {window: reach.sees(*positions) for window, reach in by_window.items()}
            self._groups.append(_Group(torch.from_numpy(rows), torch.from_numpy(table), visible))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        key_cache, value_cache = self._kv_cache[layer]
        if self._kv_scales:  # rounded as fp8 would hold them, and kept in the model's type
            k, v = (
                (to_fp8(x, scale).float() * scale).to(x.dtype)
                for x, scale in zip((k, v), self._kv_scales[layer], strict=True)
            )
        key_cache.flatten(0, 1).index_copy_(0, self._slots, k)
        value_cache.flatten(0, 1).index_copy_(0, self._slots, v)
        out, (scale, window) = q.new_empty(q.shape), self._reaches[layer]
        for group in self._groups:
            keys, values = _gather(key_cache, group.blocks), _gather(value_cache, group.blocks)
            out[group.rows] = attend(q[group.rows], keys, values, group.visible[window], scale)
        return out


def _gather(cache: Tensor, blocks: Tensor) -> Tensor:
    """As [requests, KV heads, context, head size]."""
    return cache.index_select(0, blocks.flatten()).view(len(blocks), -1, *cache.shape[2:]).transpose(1, 2)


def attend(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    requests, tokens, _, head_size = q.shape
    if tokens == 1:
        # The heads that share a KV head go in as rows of one query, so its keys are read once.
        grouped = q.view(requests, keys.shape[1], -1, head_size)
        return functional.scaled_dot_product_attention(grouped, keys, values, visible, scale=scale).reshape(
            q.shape
        )
    out = functional.scaled_dot_product_attention(
        q.transpose(1, 2), keys, values, visible, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2)
