"""A series of values over time, and which of them are wanted."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from batchscope.analysis.formats.fields import MOST_COUNTED
from batchscope.errors import InputError
from batchscope.records.server_log import FIRST_DATED_S, LAST_DATED_S

Floats = NDArray[np.float64]
_MATCHER = re.compile(
    r'\s*([A-Za-z_]\w*)\s*(=~|!~|!=|=)\s*(?:"((?:[^"\\]|\\.)*)"|([^,"]*?))\s*(?:,|\Z)', re.ASCII | re.DOTALL
)


@dataclass(frozen=True)
class TimeSeries:
    source: str
    name: str  # of its metric, or a panel's legend
    labels: dict[str, str]
    times_s: Floats  # rising
    values: Floats  # finite

    @classmethod
    def of(cls, source: str, name: str, labels: dict[str, str], times_s: Floats, values: Floats) -> Self:
        """From points in any order, some of which may be repeated or have no possible value."""
        is_known = (
            (values >= 0) & (values <= MOST_COUNTED) & (times_s >= FIRST_DATED_S) & (times_s < LAST_DATED_S)
        )
        times_s, first = np.unique(times_s[is_known], return_index=True)
        return cls(source, name, labels, times_s, values[is_known][first])

    def at(self, times_s: Floats, reach_s: float) -> Floats:
        """Its nearest values. NaN where it has none within reach."""
        if not len(self.times_s):
            return np.full(len(times_s), math.nan)
        nearest = nearest_of(self.times_s, times_s)
        return np.where(abs(self.times_s[nearest] - times_s) <= reach_s, self.values[nearest], math.nan)


def nearest_of(rising: Floats, wanted: Floats) -> NDArray[np.intp]:
    return np.searchsorted((rising[1:] + rising[:-1]) / 2, wanted)


def usual_gap(times: Floats) -> float:
    gaps = np.diff(times)
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 0.0


class Matcher(NamedTuple):
    label: str
    operator: str
    value: str

    def accepts(self, labels: dict[str, str]) -> bool:
        value = labels.get(self.label, "")
        is_same = bool(re.fullmatch(self.value, value)) if "~" in self.operator else value == self.value
        return is_same != self.operator.startswith("!")

    def __str__(self) -> str:
        """As PromQL, in which the value stays text whatever it holds."""
        escaped = re.sub(r'[\\"\0-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", self.value)
        return f'{self.label}{self.operator}"{escaped}"'


def parse_matchers(texts: Sequence[str]) -> list[Matcher]:
    """Each text is as `pod=a` or, with PromQL's quotes, as `{pod=~"a.*", job!="b"}`."""
    matchers = []
    for text in map(str.strip, texts):
        rest = text[1:-1] if text.startswith("{") and text.endswith("}") else text
        while rest.strip():
            if (found := _MATCHER.match(rest)) is None:
                raise InputError(
                    f"--label must be like namespace=prod or pod=~llm-.*, not {text!r}. "
                    'Put a value with a comma or a quote in double quotes, and write its quotes as \\".'
                )
            value = found[4] if found[3] is None else re.sub(r'\\(["\\])', r"\1", found[3])
            try:
                re.compile(value * ("~" in found[2]))
            except re.error as error:
                raise InputError(f"--label: {value!r} is not a regular expression: {error}.") from error
            matchers.append(Matcher(found[1], found[2], value))
            rest = rest[found.end() :]
    return matchers
