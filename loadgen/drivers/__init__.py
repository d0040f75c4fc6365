"""Private: the drivers, which do the I/O, and what they share."""

__all__: list[str] = []
