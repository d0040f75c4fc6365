"""Private: measured step times that the simulator is fitted to."""

__all__: list[str] = []
