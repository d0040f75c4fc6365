"""Private: other load tools' results, as levels."""

__all__: list[str] = []
