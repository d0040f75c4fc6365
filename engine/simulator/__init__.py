"""Private: profiles of a device, how they are measured and scaled, and the step times that they predict."""

__all__: list[str] = []
