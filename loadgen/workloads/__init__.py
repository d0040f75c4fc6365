"""Private: what is sent, and when."""

__all__: list[str] = []
