"""Private: readers, rules, statistics and their presentation."""

__all__: list[str] = []
