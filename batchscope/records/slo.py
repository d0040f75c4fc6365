"""A service-level objective, as in `ttft=500ms,itl=50ms`."""

import re
from typing import Self

from msgspec import Struct

from batchscope.errors import InputError

_TERM = re.compile(r"(\w+) ?(?:<=?|[=:]) ?(\d{1,12}(?:\.\d*)?|\.\d+) ?(ms|s|%)?", re.ASCII)
_FIELDS = {
    "ttft": "ttft_ms",
    "itl": "itl_ms",
    "tpot": "itl_ms",
    "latency": "latency_ms",
    "e2e": "latency_ms",
    "share": "share",
}
_EXAMPLE = "Give bounds on ttft, itl or latency, as in ttft=500ms,itl=50ms,latency=10s,share=99%."


class Slo(Struct, frozen=True):
    """Bounds on each request, and the share of requests that must keep them all."""

    ttft_ms: float | None = None
    itl_ms: float | None = None
    latency_ms: float | None = None
    share: float = 0.95

    @classmethod
    def parse(cls, text: str) -> Self:
        values: dict[str, float] = {}
        for term in filter(None, map(str.strip, text.lower().split(","))):
            found = _TERM.fullmatch(term)
            name = found and _FIELDS.get(found[1].removesuffix("_ms"))
            if (
                not found
                or not name
                or name in values
                or found[3] in (("ms", "s") if name == "share" else ("%",))
            ):
                raise InputError(f"Bad term in the SLO: {term!r}. {_EXAMPLE}")
            value = float(found[2])
            values[name] = value * {"s": 1e3, "%": 1e-2}.get(found[3], 1)
            if not value or (name == "share" and values[name] > 1):
                raise InputError(f"{term!r} in the SLO can never be met. {_EXAMPLE}")
        if not values.keys() - {"share"}:
            raise InputError(f"The SLO has no bound. {_EXAMPLE}")
        return cls(**values)
