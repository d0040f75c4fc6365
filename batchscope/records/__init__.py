"""Private: the vocabulary that the load generator, the engine and the analysis share."""

__all__: list[str] = []
