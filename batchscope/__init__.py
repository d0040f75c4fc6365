"""Find the limit that starves an LLM server's batch.

The stable interface is the `diagnose` command with its JSON output, the engine's HTTP routes, the stored
formats, and the names in `__all__` here. Every submodule is private and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
