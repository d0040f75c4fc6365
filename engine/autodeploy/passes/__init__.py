"""Private: the rewrites. Each takes a graph, and gives how many sites it matched."""

__all__: list[str] = []
