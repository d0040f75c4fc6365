"""Private: pages and exports. A page is a list of blocks, which a module for each format writes out."""

__all__: list[str] = []
