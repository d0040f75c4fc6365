"""Private: profiles of a device, and the step times that they give for a card and a model."""

__all__: list[str] = []
