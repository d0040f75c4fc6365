"""A table may hold the experiment itself: one curve with a feature, and another without."""

import re
from collections.abc import Callable

from batchscope.analysis.causes.base import NOTABLE, Assessment, Fix, TimeLost
from batchscope.analysis.evidence.window import Window
from batchscope.records.finding import Confidence

_OFF = re.compile(r"\b(?:off|no|non|none|without|w/o|disabled|base(?:line)?|false|0)\b")
_MOST_CURVES = 50  # each is held against every other

IsFixed = Callable[[str, str], bool]  # by the names of a curve and of another


def switched(feature: str, *, on: bool) -> IsFixed:
    def is_fixed(own: str, other: str) -> bool:
        names = [re.sub("[_=]", " ", name).lower() for name in (own, other)]
        is_off = [bool(_OFF.search(name)) for name in names]
        return any(re.search(feature, name) for name in names) and is_off == [on, not on]

    return is_fixed


def beaten_by_another_curve(window: Window, is_fixed: IsFixed, how: str, fix: Fix) -> Assessment | None:
    """They are compared at the highest load that both have."""
    if not ((own := window.context.series) and own.unit):
        return None
    gains = {}
    for other in window.context.tables[:_MOST_CURVES]:
        if other is not own and other.unit == own.unit and is_fixed(own.name, other.name):
            theirs = {point.load: point.throughput for point in other.points}
            if shared := [point for point in own.points if point.load in theirs]:
                gains[other.name] = theirs[shared[-1].load] / shared[-1].throughput
    if (gain := max(gains.values(), default=1)) <= 1 + NOTABLE / 2:
        return None
    return Assessment(
        TimeLost(1 - 1 / gain),
        f"{how}, throughput is {gain:.2f} times as high",
        [f"that is the curve {max(gains, key=gains.__getitem__)!r}"],
        fix,
        "throughput rises at the same load",
        Confidence.LIKELY,
        basis="two curves of a table",
    )
