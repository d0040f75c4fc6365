"""Private: from the causes' assessments to findings, ranked by what their fixes should give."""

__all__: list[str] = []
