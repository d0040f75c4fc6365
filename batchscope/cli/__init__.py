"""Private: the `diagnose` command. Import heavy modules inside commands, so that --help is instant."""

__all__: list[str] = []
