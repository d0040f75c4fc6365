"""Private: what runs a scheduled step: CUDA, the CPU, or a step-time model."""

__all__: list[str] = []
