"""How each figure changed at each load that two runs share, and whether by more than the noise."""

import math
from collections.abc import Callable
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from batchscope.analysis.compare import like_load
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.stats.curve import Load, load_of
from batchscope.records.load import Level

# A run's own interval misses what differs between runs, such as the card's clock.
_LEAST_NOISE, _LEAST_REPEATED_NOISE = 0.05, 0.01
_LEAST_NOISE_MS = 1.0  # of TTFT and latency, which include the client's own delays
_ASSUMED_NOISE = 0.07  # of throughput and ITL, where a run has no interval
_ASSUMED_TTFT_NOISE = 0.2
_NOISE_FACTORS = {"mean": 1, "p50": 1, "p90": 2, "p99": 4}  # a tail differs more between runs
_LEAST_TAIL_NOISE_MS = 5.0  # one late wake-up of the client or the server
_Z95 = 1.96
# Clients with replies of one length keep the pattern in which they began, and it differs between runs.
# These figures follow it: one more prompt in a step can nearly double them.
_SET_BY_PATTERN = {f"{family}_{figure}" for family in ("ttft", "itl") for figure in ("p50", "p90", "p99")}


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    WITHIN_NOISE = "within_noise"
    INVALID = "invalid"  # in one of the two, the load was not delivered or the level is unfinished


class Reading(NamedTuple):
    value: float
    ci95: float | None = None
    valid: bool = True
    is_repeated: bool = False


class Metric(NamedTuple):
    title: str
    family: str  # the name of its tolerance
    read: Callable[[Level], tuple[float | None, float | None]]
    assumed_noise: float = _ASSUMED_NOISE
    least_noise: float = 0.0  # in its own unit
    noise_factor: float = 1.0  # on the least share, and on the assumed one

    @property
    def more_is_better(self) -> bool:
        return self.family in ("throughput", "goodput")


def _times(family: str, title: str, assumed_noise: float, least_ms: float) -> dict[str, Metric]:
    def metric(figure: str, factor: float) -> Metric:
        def read(level: Level) -> tuple[float | None, float | None]:
            stats = getattr(level, f"{family}_ms")
            return getattr(stats, figure), getattr(stats, "ci95" if figure == "mean" else f"{figure}_ci95")

        least = least_ms if figure in ("mean", "p50") else _LEAST_TAIL_NOISE_MS
        return Metric(f"{title} {figure}, ms", family, read, assumed_noise, least, factor)

    return {f"{family}_{x}".removesuffix("_mean"): metric(x, factor) for x, factor in _NOISE_FACTORS.items()}


def _goodput(level: Level) -> tuple[float | None, float | None]:
    return (
        (level.goodput.requests_per_s, level.goodput.requests_per_s_ci95) if level.goodput else (None, None)
    )


def _slo_percent(level: Level) -> tuple[float | None, float | None]:
    if level.goodput is None:
        return None, None
    return 100 * level.goodput.share, level.goodput.share_ci95 and 100 * level.goodput.share_ci95


def _failed_percent(level: Level) -> tuple[float | None, float | None]:
    if not (count := level.failed + level.completed):
        return None, None
    share = level.failed / count
    return 100 * share, 100 * _Z95 * math.sqrt(share * (1 - share) / count)


METRICS = {
    "throughput": Metric(
        "tokens/s", "throughput", lambda x: (x.output_tokens_per_s, x.output_tokens_per_s_ci95)
    ),
    "slo": Metric("met SLO, %", "goodput", _slo_percent),
    "goodput": Metric("good requests/s", "goodput", _goodput),
    **_times("ttft", "TTFT", _ASSUMED_TTFT_NOISE, _LEAST_NOISE_MS),
    **_times("itl", "ITL", _ASSUMED_NOISE, 0),
    **_times("latency", "latency", _ASSUMED_NOISE, _LEAST_NOISE_MS),
    "failures": Metric("failed, %", "failures", _failed_percent),
    # Only of servers that were watched. At one throughput, the requests in flight grow as their latency does.
    "in_flight": Metric("requests in flight", "latency", lambda _: (None, None), least_noise=1),
    "waiting": Metric("requests waiting", "waiting", lambda _: (None, None), least_noise=1),
}
Readings = dict[Load, dict[str, Reading]]


class Change(Struct, frozen=True, kw_only=True):
    run: str
    load: float
    load_unit: str
    metric: str
    baseline: float
    value: float
    baseline_ci95: float | None
    value_ci95: float | None
    change: float | None  # as a share of the baseline; None if that is 0
    noise: float  # in the metric's unit
    noise_assumed: bool
    verdict: Verdict
    simulated: bool
    estimated: bool

    @property
    def at(self) -> Load:
        return Load(self.load_unit, self.load)


def readings(subject: Subject, *, whole_run: bool) -> Readings:
    """`whole_run` takes throughput over ramp-up and drain too, as other tools do."""
    if like_load.is_watched(subject):
        return both_readings(subject, subject)[0]
    found: dict[Load, dict[str, list[Reading]]] = {}
    for level in subject.levels:
        for name, metric in METRICS.items():
            value, ci95 = metric.read(level)
            if name == "throughput" and whole_run:
                value = level.overall_output_tokens_per_s or value
            if value is not None:
                found.setdefault(load_of(level), {}).setdefault(name, []).append(
                    Reading(value, ci95, level.valid and not level.unfinished)
                )
    for table in [] if subject.levels else subject.tables[:1]:
        for point in table.points:
            rate = point.throughput if table.unit == "tokens/s" else None
            times_s = {"ttft": point.ttft_s, "itl": point.itl_s, "latency": point.latency_s}
            values = {"throughput": rate} | {name: each and each * 1e3 for name, each in times_s.items()}
            found[Load("clients", point.concurrency)] = {k: [Reading(v)] for k, v in values.items() if v}
    return {load: {name: _pool(some) for name, some in found[load].items()} for load in sorted(found)}


def both_readings(baseline: Subject, other: Subject) -> tuple[Readings, Readings]:
    if like_load.is_watched(baseline) and like_load.is_watched(other):
        sides = [
            {
                load: {name: Reading(*some[name]) for name in METRICS if name in some}
                for load, some in side.items()
            }
            for side in like_load.matched(baseline, other)
        ]
    else:
        sides = [readings(each, whole_run=baseline.tool != other.tool) for each in (baseline, other)]
    return sides[0], sides[1]


def _pool(repeats: list[Reading]) -> Reading:
    """A load that was listed several times shows the noise between runs itself."""
    repeats = [each for each in repeats if each.valid] or repeats
    if len(repeats) == 1:
        return repeats[0]
    values, intervals = [each.value for each in repeats], [each.ci95 for each in repeats]
    spread = max(values) - min(values)
    known = None if None in intervals and len(repeats) < 3 else max(spread, *(x or 0 for x in intervals))
    return Reading(fmean(values), known, repeats[0].valid, is_repeated=True)


def incomparable(baseline: Subject, other: Subject) -> set[str]:
    """The metrics that the two define differently. Other tools' ITL is each request's mean."""
    by_tool = {"itl_p50", "itl_p90", "itl_p99"} if baseline.tool != other.tool else set()
    return by_tool | ({"slo", "goodput"} if baseline.slo != other.slo else set())


def changes(name: str, baseline: Subject, other: Subject) -> list[Change]:
    before, after = both_readings(baseline, other)
    guessed = {load_of(x) for x in baseline.levels + other.levels if x.output_tokens_estimated}
    unlike, found = incomparable(baseline, other), []
    for load in filter(after.__contains__, before):
        for metric in filter(after[load].__contains__, before[load]):
            one, two = before[load][metric], after[load][metric]
            if (metric in ("failures", "waiting") and not (one.value or two.value)) or metric in unlike:
                continue
            noise = _noise(METRICS[metric], one, two)
            if metric in _SET_BY_PATTERN and (
                _is_one_pattern(baseline, load, one) or _is_one_pattern(other, load, two)
            ):
                noise = max(noise, max(one.value, two.value) / 2)
            found.append(
                Change(
                    run=name,
                    load=load.amount,
                    load_unit=load.kind,
                    metric=metric,
                    baseline=round(one.value, 3),
                    value=round(two.value, 3),
                    baseline_ci95=one.ci95 and round(one.ci95, 4),
                    value_ci95=two.ci95 and round(two.ci95, 4),
                    change=round(two.value / one.value - 1, 4) if one.value else None,
                    noise=round(noise, 3),
                    noise_assumed=one.ci95 is None or two.ci95 is None,
                    verdict=_judge(metric, one, two, noise),
                    simulated=baseline.simulated or other.simulated,
                    estimated=load in guessed and METRICS[metric].family in ("throughput", "itl"),
                )
            )
    return found


def _is_one_pattern(run: Subject, load: Load, reading: Reading) -> bool:
    is_regular = isinstance(run.load_settings.get("osl"), int) and not run.load_settings.get("think_time")
    return is_regular and load.kind == "clients" and load.amount > 1 and not reading.is_repeated


def _noise(metric: Metric, one: Reading, two: Reading) -> float:
    """Half the width of the difference's 95% interval."""
    assumed = metric.assumed_noise * metric.noise_factor
    halves = [x.value * assumed / math.sqrt(2) if x.ci95 is None else x.ci95 for x in (one, two)]
    least = _LEAST_REPEATED_NOISE if one.is_repeated and two.is_repeated else _LEAST_NOISE
    return max(math.hypot(*halves), least * metric.noise_factor * one.value, metric.least_noise)


def _judge(metric: str, one: Reading, two: Reading, noise: float) -> Verdict:
    if not (one.valid and two.valid):
        return Verdict.INVALID
    if abs(two.value - one.value) <= noise:
        return Verdict.WITHIN_NOISE
    return Verdict.BETTER if (two.value > one.value) == METRICS[metric].more_is_better else Verdict.WORSE
