"""Private: the formats that users' files come in. Nothing here knows a server."""

__all__: list[str] = []
