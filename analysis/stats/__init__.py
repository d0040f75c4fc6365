"""Private: the figures of a load, from its requests or from a user's table."""

__all__: list[str] = []
