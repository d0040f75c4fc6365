"""Private: run one load under many settings, on the built-in engine or on a server that is launched."""

__all__: list[str] = []
