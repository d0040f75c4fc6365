"""The engine's speed on a GPU, beside vLLM's."""
