"""Find the limit that starves an LLM server's batch.

The stable interface is the `diagnose` command with its JSON output, the engine's HTTP routes, the stored
formats, and the names in `__all__` here. Every submodule is private and may change in any release.
"""

from typing import TYPE_CHECKING

from batchscope.errors import BatchscopeError, InputError, ServerError

if TYPE_CHECKING:
    from batchscope.api import Comparison, Finding, Plan, Run, analyze, compare, load, plan, sweep, tune
else:

    def __getattr__(name: str) -> object:
        """Every command imports this package, and few of them need what the API loads."""
        if name not in __all__:
            raise AttributeError(f"module 'batchscope' has no attribute {name!r}")
        from batchscope import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return __all__


__version__ = "0.1.0"
__all__ = [
    "BatchscopeError",
    "Comparison",
    "Finding",
    "InputError",
    "Plan",
    "Run",
    "ServerError",
    "__version__",
    "analyze",
    "compare",
    "load",
    "plan",
    "sweep",
    "tune",
]
