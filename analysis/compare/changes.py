"""How each figure changed at each load that two runs share, and whether by more than the noise."""

import math
from collections.abc import Callable
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from batchscope.analysis.curve import Load, load_of
from batchscope.analysis.report.subject import Subject
from batchscope.records.load import Level

# A run's own interval misses what differs between runs, such as the card's clock.
_LEAST_NOISE, _LEAST_REPEATED_NOISE = 0.05, 0.01
_LEAST_NOISE_MS = 1.0  # of TTFT and latency, which include the client's own delays
_ASSUMED_NOISE = 0.07  # of throughput and ITL, where a run has no interval
_ASSUMED_TTFT_NOISE = 0.2
_Z95 = 1.96


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    WITHIN_NOISE = "within_noise"
    INVALID = "invalid"  # the generator did not deliver the load in one of the two


class Reading(NamedTuple):
    value: float
    ci95: float | None = None
    valid: bool = True
    is_repeated: bool = False


class Metric(NamedTuple):
    title: str
    read: Callable[[Level], tuple[float | None, float | None]]
    assumed_noise: float = _ASSUMED_NOISE
    least_noise: float = 0.0  # in its own unit


def _throughput(level: Level) -> tuple[float | None, float | None]:
    """Equal requests end in waves, which widen the interval of slices in time but not that of latencies.

    In a closed loop, throughput is the clients' tokens over their latency, so it is as certain as that.
    """
    rate, ci95, latency = level.output_tokens_per_s, level.output_tokens_per_s_ci95, level.latency_ms
    if ci95 and latency.mean and latency.ci95 is not None and load_of(level).kind == "clients":
        ci95 = min(ci95, rate * latency.ci95 / latency.mean)
    return rate, ci95


def _itl(level: Level) -> tuple[float | None, float | None]:
    """Likewise, its mean is the latency after the first token over the tokens after it."""
    ci95, latency, ttft = level.itl_ms.ci95, level.latency_ms.ci95, level.ttft_ms.ci95
    if ci95 and latency is not None and ttft is not None and level.output_tokens > level.completed > 0:
        ci95 = min(ci95, math.hypot(latency, ttft) / (level.output_tokens / level.completed - 1))
    return level.itl_ms.mean, ci95


def _failed_percent(level: Level) -> tuple[float | None, float | None]:
    if not (count := level.failed + level.completed):
        return None, None
    share = level.failed / count
    return 100 * share, 100 * _Z95 * math.sqrt(share * (1 - share) / count)


METRICS = {
    "throughput": Metric("tokens/s", _throughput),
    "ttft": Metric(
        "TTFT, ms", lambda x: (x.ttft_ms.mean, x.ttft_ms.ci95), _ASSUMED_TTFT_NOISE, _LEAST_NOISE_MS
    ),
    "itl": Metric("ITL, ms", _itl),
    "latency": Metric(
        "latency, ms", lambda x: (x.latency_ms.mean, x.latency_ms.ci95), _ASSUMED_NOISE, _LEAST_NOISE_MS
    ),
    "failures": Metric("failed, %", _failed_percent),
}
Readings = dict[Load, dict[str, Reading]]


class Change(Struct, frozen=True, kw_only=True):
    run: str
    load: float
    load_unit: str
    metric: str
    baseline: float
    value: float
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
    found: dict[Load, dict[str, list[Reading]]] = {}
    for level in subject.levels:
        for name, metric in METRICS.items():
            value, ci95 = metric.read(level)
            if name == "throughput" and whole_run:
                value = level.overall_output_tokens_per_s or value
            if value is not None:
                found.setdefault(load_of(level), {}).setdefault(name, []).append(
                    Reading(value, ci95, level.valid)
                )
    for table in [] if subject.levels else subject.tables[:1]:
        for point in table.points:
            rate = point.throughput if table.unit == "tokens/s" else None
            times_s = {"ttft": point.ttft_s, "itl": point.itl_s, "latency": point.latency_s}
            values = {"throughput": rate} | {name: each and each * 1e3 for name, each in times_s.items()}
            found[Load("clients", point.concurrency)] = {k: [Reading(v)] for k, v in values.items() if v}
    return {load: {name: _pool(some) for name, some in found[load].items()} for load in sorted(found)}


def _pool(repeats: list[Reading]) -> Reading:
    """A load that was listed several times shows the noise between runs itself."""
    repeats = [each for each in repeats if each.valid] or repeats
    if len(repeats) == 1:
        return repeats[0]
    values, intervals = [each.value for each in repeats], [each.ci95 for each in repeats]
    spread = max(values) - min(values)
    known = None if None in intervals and len(repeats) < 3 else max(spread, *(x or 0 for x in intervals))
    return Reading(fmean(values), known, repeats[0].valid, is_repeated=True)


def changes(name: str, baseline: Subject, other: Subject) -> list[Change]:
    whole_run = baseline.tool != other.tool
    before, after = (readings(each, whole_run=whole_run) for each in (baseline, other))
    guessed = {load_of(x) for x in baseline.levels + other.levels if x.output_tokens_estimated}
    found = []
    for load in filter(after.__contains__, before):
        for metric in filter(after[load].__contains__, before[load]):
            one, two = before[load][metric], after[load][metric]
            if metric == "failures" and not (one.value or two.value):
                continue
            noise = _noise(METRICS[metric], one, two)
            found.append(
                Change(
                    run=name,
                    load=load.amount,
                    load_unit=load.kind,
                    metric=metric,
                    baseline=round(one.value, 3),
                    value=round(two.value, 3),
                    change=round(two.value / one.value - 1, 4) if one.value else None,
                    noise=round(noise, 3),
                    noise_assumed=one.ci95 is None or two.ci95 is None,
                    verdict=_judge(metric, one, two, noise),
                    simulated=baseline.simulated or other.simulated,
                    estimated=load in guessed and metric in ("throughput", "itl"),
                )
            )
    return found


def _noise(metric: Metric, one: Reading, two: Reading) -> float:
    """Half the width of the difference's 95% interval."""
    halves = [x.value * metric.assumed_noise / math.sqrt(2) if x.ci95 is None else x.ci95 for x in (one, two)]
    least = _LEAST_REPEATED_NOISE if one.is_repeated and two.is_repeated else _LEAST_NOISE
    return max(math.hypot(*halves), least * one.value, metric.least_noise)


def _judge(metric: str, one: Reading, two: Reading, noise: float) -> Verdict:
    if not (one.valid and two.valid):
        return Verdict.INVALID
    if abs(two.value - one.value) <= noise:
        return Verdict.WITHIN_NOISE
    return Verdict.BETTER if (two.value > one.value) == (metric == "throughput") else Verdict.WORSE
