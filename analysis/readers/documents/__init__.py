"""Private: what people write: commands, manifests, configs and tables."""

__all__: list[str] = []
