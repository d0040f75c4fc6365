"""Private: `diagnose plan`."""

__all__: list[str] = []
