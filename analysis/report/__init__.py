"""Private: reports and comparisons, as a page of blocks and as HTML, Markdown, a notebook, CSV or a trace."""

__all__: list[str] = []
