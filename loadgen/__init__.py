"""Private: workloads, wire protocols and the load driver."""

__all__: list[str] = []
