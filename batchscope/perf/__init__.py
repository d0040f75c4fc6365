"""Private: one model of a deployment's speed, for the simulator, for gains and for plans."""

__all__: list[str] = []
