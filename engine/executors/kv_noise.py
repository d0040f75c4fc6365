"""Stand-in keys and values, for timing steps whose contexts were never computed."""

import torch
from torch import Tensor


@torch.inference_mode()
def fill_with_noise(pool: Tensor, blocks: list[int]) -> None:
    """`pool` is [layers, 2, blocks, ...]. Requests with like contexts would all choose the same experts."""
    noise = torch.randn(len(blocks), *pool.shape[3:], dtype=torch.bfloat16, device=pool.device).to(pool.dtype)
    if pool.itemsize == 1:  # PyTorch indexes fp8 only as bytes
        pool, noise = pool.view(torch.uint8), noise.view(torch.uint8)
    pool[:, :, torch.tensor(blocks, device=pool.device)] = noise
