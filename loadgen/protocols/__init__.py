"""Private: wire formats. They build requests and decode timestamped bytes, and do no I/O."""

__all__: list[str] = []
