"""Private: what a tune's trials say, and how it is shown."""

__all__: list[str] = []
