"""Private: serve an unmodified transformers model, by exporting its graph and rewriting that."""

__all__: list[str] = []
