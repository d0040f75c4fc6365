"""Private: matplotlib figures, a module each. They are narrow, so that a phone can show them."""

__all__: list[str] = []
