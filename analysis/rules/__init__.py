"""Private: a module a cause. Rules see common records and know no server."""

__all__: list[str] = []
