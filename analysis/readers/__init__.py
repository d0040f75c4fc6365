"""Private: a module a source, each yielding samples in common terms."""

__all__: list[str] = []
