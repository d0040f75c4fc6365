"""Private: what servers print and serve, a module a source."""

__all__: list[str] = []
