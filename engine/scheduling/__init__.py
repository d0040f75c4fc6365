"""Private: which requests run in a step, and their KV blocks. It uses no torch and no clock."""

__all__: list[str] = []
