"""Private: from users' files to findings, and their presentation."""

__all__: list[str] = []
