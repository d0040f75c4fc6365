"""Private: set runs side by side. The first is the baseline."""

__all__: list[str] = []
