"""Private: the jobs that join the load generator, the engine and the analysis."""

__all__: list[str] = []
