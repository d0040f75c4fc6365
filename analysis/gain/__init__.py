"""Private: what a finding's fix should give, from the user's own step times."""

__all__: list[str] = []
