"""Private: the reference engine: a paged KV cache, an in-flight batcher and three executors."""

__all__: list[str] = []
