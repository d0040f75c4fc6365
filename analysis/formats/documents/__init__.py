"""Private: commands, configs and tables, read from a file's start as it was written."""

__all__: list[str] = []
