"""Decide whether a run has regressed. What cannot be judged does not pass."""

import re
from collections.abc import Mapping

from batchscope.analysis.compare.changes import METRICS, Change, Verdict, readings
from batchscope.analysis.report.subject import Subject
from batchscope.errors import InputError

Tolerances = Mapping[str, float]  # by metric, the share by which it may worsen
USUAL: Tolerances = {"throughput": 0.05}
_GATED = [name for name in METRICS if name != "failures"]  # more failures always count
_TERM = re.compile(r"(?:(\w+) ?[=:] ?)?(\d{1,6}(?:\.\d+)?) ?%", re.ASCII)


def parse_tolerances(text: str) -> Tolerances:
    tolerances = {}
    for term in map(str.strip, text.lower().split(",")):
        found = _TERM.fullmatch(term)
        name = found and (found[1] or "throughput")
        if not found or name not in _GATED or name in tolerances:
            raise InputError(
                f"Bad term in the tolerance: {term!r}. Give a percentage for each of {', '.join(_GATED)} "
                "that matters, as in throughput=5%,ttft=20%."
            )
        tolerances[name] = float(found[2]) / 100
    return {**USUAL, **tolerances}


def regressions(name: str, baseline: Subject, changes: list[Change], tolerances: Tolerances) -> list[str]:
    before, found = readings(baseline, whole_run=False), []
    by_place = {(change.at, change.metric): change for change in changes}
    for metric in tolerances:
        loads = [load for load, some in before.items() if metric in some and some[metric].valid]
        if not loads:
            raise InputError(
                f"The baseline has no valid level with {metric}, so no regression can be judged."
            )
        for load in loads:
            change = by_place.get((load, metric))
            if change is None or change.verdict is Verdict.INVALID:
                found.append(f"{name} has no valid {metric} at {load}")
            elif change.verdict is Verdict.WORSE and abs(change.change or 1) > tolerances[metric]:
                found.append(
                    f"{name} at {load}: {metric} is {abs(change.change or 1):.1%} worse, and "
                    f"{100 * tolerances[metric]:g}% is allowed"
                )
    return found + [
        f"{name} at {change.at}: {change.value:.3g}% of the requests failed, not {change.baseline:.3g}%"
        for change in changes
        if change.metric == "failures" and change.verdict is Verdict.WORSE
    ]


def blind_spots(name: str, changes: list[Change], tolerances: Tolerances) -> list[str]:
    """Where the noise would hide a regression of twice the tolerance."""
    noisy = [
        (change.noise / change.baseline, change)
        for change in changes
        if change.metric in tolerances and change.verdict is Verdict.WITHIN_NOISE and change.baseline
    ]
    hidden = [(share, x) for share, x in noisy if share > 2 * max(tolerances[x.metric], USUAL["throughput"])]
    if not hidden:
        return []
    share, worst = max(hidden, key=lambda pair: pair[0])
    return [
        f"In {name} at {worst.at}, the noise in {worst.metric} is {share:.0%}, so the gate cannot see a "
        "smaller regression. Run longer levels, with --requests or --duration."
    ]
