"""Private: the CUDA executor's Triton kernels."""

__all__: list[str] = []
