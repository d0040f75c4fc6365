"""Private: model shapes, weights and the forward pass."""

__all__: list[str] = []
