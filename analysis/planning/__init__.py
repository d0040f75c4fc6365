"""Private: a plan's figures, launch commands and page."""

__all__: list[str] = []
