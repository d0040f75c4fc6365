"""Decide whether a run has regressed. What cannot be judged does not pass."""

import re
from collections.abc import Mapping

from batchscope.analysis.compare.changes import METRICS, Change, Verdict, both_readings
from batchscope.analysis.compare.differences import unlike_loads
from batchscope.analysis.compare.like_load import is_watched
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.stats.curve import Load, load_of
from batchscope.errors import InputError

Tolerances = Mapping[str, float]  # those that the user gave: by family, the share by which it may worsen
_USUAL = {"throughput": 0.05, "goodput": 0.05, "ttft": 0.25, "itl": 0.1, "latency": 0.1}
_TERM = re.compile(r"(?:(\w+) ?[=:] ?)?(\d{1,6}(?:\.\d+)?) ?%", re.ASCII)


def parse_tolerances(text: str) -> Tolerances:
    tolerances = {}
    for term in map(str.strip, text.lower().split(",")):
        found = _TERM.fullmatch(term)
        name = found and (found[1] or "throughput")
        if not found or name not in _USUAL or name in tolerances:
            raise InputError(
                f"Bad term in the tolerance: {term!r}. Give a percentage for each of {', '.join(_USUAL)} "
                "that matters, as in throughput=5%,ttft=20%."
            )
        tolerances[name] = float(found[2]) / 100
    return tolerances


def regressions(
    baseline: Subject, other: Subject, changes: list[Change], tolerances: Tolerances
) -> list[str]:
    name, before, found = other.name, both_readings(baseline, other)[0], []
    is_seen_only = is_watched(baseline) and is_watched(other)  # so there is no load that both had to run
    if is_seen_only and not changes:
        return [f"{name} and the baseline share no steady load, so it cannot be judged"]
    by_place = {(change.at, change.metric): change for change in changes}
    for family, tolerance in (_USUAL | dict(tolerances)).items():
        lead = "in_flight" if is_seen_only and family == "latency" else family
        loads = [
            load for load, some in before.items() if any(x in some and some[x].valid for x in (family, lead))
        ]
        is_needed = (family == "throughput" and not is_seen_only) or family in tolerances
        if is_needed and not loads:
            raise InputError(
                f"The baseline has no valid level with {family}, so no regression can be judged."
            )
        for load in loads:
            if (
                change := by_place.get((load, family)) or by_place.get((load, lead))
            ) is None or change.verdict is Verdict.INVALID:
                found += [f"{name} has no valid {family} at {load}"] * is_needed
                continue
            own = (by_place.get((load, key)) for key, metric in METRICS.items() if metric.family == family)
            worse = [x for x in own if x and x.verdict is Verdict.WORSE and _harm(x) > tolerance]
            if worst := max(worse, key=_harm, default=None):
                found.append(
                    f"{name} at {load}: {worst.metric} is {_harm(worst):.1%} worse, and "
                    f"{100 * tolerance:g}% is allowed"
                )
    unlike = unlike_loads(baseline, other, any_server=True) if baseline.tool == other.tool else []
    unlike += ["Prometheus gave only a part of the data"] * bool(baseline.partial_by or other.partial_by)
    if unlike := unlike + ["only one of the two is simulated"] * (baseline.simulated != other.simulated):
        found.append(f"{name} cannot be held against the baseline: {'; '.join(unlike)}")
    found += [
        f"{name} at {load} is overloaded, and the baseline is not"
        for load in sorted(_overloaded(other) & (before.keys() - _overloaded(baseline)))
    ]
    return found + [
        f"{name} at {change.at}: {change.value:.3g}% of the requests failed, not {change.baseline:.3g}%"
        for change in changes
        if change.metric == "failures" and change.verdict is Verdict.WORSE
    ]


def _harm(change: Change) -> float:
    return abs(change.change or 1)


def _overloaded(run: Subject) -> set[Load]:
    """Of a load that ran twice, the later level stands."""
    return {load for load, level in {load_of(x): x for x in run.levels}.items() if level.overloaded}


def blind_spots(name: str, changes: list[Change], tolerances: Tolerances) -> list[str]:
    """Where the noise would hide a regression of twice the tolerance."""
    tolerances = {"throughput": _USUAL["throughput"], **tolerances}
    noisy = [
        (change.noise / change.baseline, change)
        for change in changes
        if change.metric in tolerances and change.verdict is Verdict.WITHIN_NOISE and change.baseline
    ]
    hidden = [(share, x) for share, x in noisy if share > 2 * max(tolerances[x.metric], _USUAL["throughput"])]
    if not hidden:
        return []
    share, worst = max(hidden, key=lambda pair: pair[0])
    return [
        f"In {name} at {worst.at}, the noise in {worst.metric} is {share:.0%}, so the gate cannot see a "
        "smaller regression. Run longer levels, with --requests or --duration."
    ]
