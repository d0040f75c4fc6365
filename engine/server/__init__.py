"""Private: the HTTP front end, and its link to the core process."""

__all__: list[str] = []
