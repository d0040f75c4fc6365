"""Private: the CUDA executor's Triton kernels, and how attention's work is dealt to them."""

__all__: list[str] = []
