"""Choose each level from those before: double the load until it is too much, then halve the gap."""

from msgspec import Struct

from batchscope.analysis.stats.curve import is_flat, load_of
from batchscope.records.choices import Search
from batchscope.records.load import Level
from batchscope.records.slo import Slo

_KNEE_SHARE = 0.9  # of the best throughput
_CLOSE_ENOUGH = 1.1
_MOST_LEVELS = 32
_LEAST_RATE = 0.05
_NEAR_MISS = 0.5  # of the requests kept the SLO


class Interval(Struct, frozen=True):
    """The most load that clearly met the SLO, and the least that clearly missed it."""

    low: float | None
    high: float | None


class Found(Struct, frozen=True, kw_only=True):
    search: Search
    level: int | None  # its position in the levels
    concurrency: int | None
    rate: float | None
    interval: Interval | None  # with an SLO
    is_confirmed: bool  # by a second, longer level
    is_bounded: bool  # else the load could not be raised far enough
    summary: str


def _amount(level: Level) -> float:
    return load_of(level).amount


def next_load(kind: Search, levels: list[Level], most: float, slo: Slo) -> float | None:
    """None when the search is over."""
    wanted = _wanted_load(kind, levels, most) if len(levels) < _MOST_LEVELS else None
    # An invalid level does not narrow the search, which would ask for it again and again.
    if wanted is not None and wanted not in map(_amount, levels):
        return wanted
    if kind is not Search.SLO:
        return None
    # A short level can pass or miss by luck, so those on either side of the answer run again, longer.
    low, high, _ = _bracket(kind, levels)
    near = high if low and high and high.goodput and high.goodput.share >= _NEAR_MISS else None
    if unconfirmed := next((x for x in (low, near) if x and not _is_repeated(x, levels)), None):
        return _amount(unconfirmed)
    # An answer that is met only narrowly needs a load below it that is met clearly.
    if low is None or (_interval(levels, slo).low or 0) >= _amount(low) / _CLOSE_ENOUGH**2:
        return None
    lower = round(_amount(low) / _CLOSE_ENOUGH, 2 if low.rate or low.speedup else None)
    return None if not lower or lower in map(_amount, levels) else lower


def _interval(levels: list[Level], slo: Slo) -> Interval:
    """Only a level whose share is clear of the SLO's, by its own 95% interval, bounds the limit."""
    low = _bracket(Search.SLO, levels)[0]
    answer, met, missed = _amount(low) if low else 0, [], []
    for level in _usable(levels):
        if goodput := level.goodput:
            is_clear = goodput.share == 1 or abs(goodput.share - slo.share) > (goodput.share_ci95 or 0)
            met += [_amount(level)] * (is_clear and _amount(level) <= answer)
            missed += [_amount(level)] * (is_clear and not goodput.meets_slo)
    return Interval(max(met, default=None), min(missed, default=None))


def _usable(levels: list[Level]) -> list[Level]:
    """By rising load. Of one that ran twice, the later stands."""
    return sorted({_amount(level): level for level in levels if level.valid}.values(), key=_amount)


def _is_repeated(level: Level, levels: list[Level]) -> bool:
    return sum(_amount(each) == _amount(level) for each in levels) > 1


def _wanted_load(kind: Search, levels: list[Level], most: float) -> float | None:
    is_whole = not (levels[0].rate or levels[0].speedup)
    low, high, is_bounded = _bracket(kind, levels)
    if not is_bounded:
        top = max(levels, key=_amount)
        return min(most, 2 * _amount(top)) if _amount(top) < most and top.valid else None
    if high is None:
        return None
    if low is None:  # even the first level was past it
        half = _amount(high) // 2 if is_whole else _amount(high) / 2
        return half if half >= _LEAST_RATE else None
    middle = (_amount(low) + _amount(high)) / 2
    is_close = _amount(high) <= _CLOSE_ENOUGH * _amount(low) or (
        is_whole and _amount(high) - _amount(low) < 2
    )
    return None if is_close else int(middle) if is_whole else round(middle, 4)


def conclude(kind: Search, levels: list[Level], slo: Slo) -> Found:
    low, high, is_bounded = _bracket(kind, levels)
    level = high if kind is Search.KNEE and is_bounded else low
    is_confirmed = level is not None and _is_repeated(level, [each for each in levels if each.valid])
    interval = _interval(levels, slo) if kind is Search.SLO else None
    if level is None:
        summary = "No level met the SLO." if kind is Search.SLO else "No level could be used."
    else:
        load = describe_load(level.concurrency, level.rate, level.speedup)
        at = f"{load} ({level.output_tokens_per_s:,.0f} tokens/s)"
        summary = {
            (Search.KNEE, True): f"The knee is at {at}: more load adds little.",
            (Search.KNEE, False): f"There is no knee up to {at}.",
            (Search.SLO, True): f"The highest load that meets the SLO is {at}.",
            (Search.SLO, False): f"The SLO still holds at {at}, the most that was delivered.",
        }[kind, is_bounded]
        if kind is Search.SLO:
            summary += (
                " A longer level confirmed it." if is_confirmed else " No longer level has confirmed it."
            )
            if interval and interval.low and interval.high:
                summary += f" The limit lies between {interval.low:g} and {interval.high:g}."
    return Found(
        search=kind,
        level=None if level is None else levels.index(level),
        concurrency=level.concurrency if level else None,
        rate=level.rate if level else None,
        interval=interval,
        is_confirmed=is_confirmed,
        is_bounded=is_bounded,
        summary=summary + " (Simulated.)" * levels[0].simulated,
    )


def describe_load(concurrency: int | None, rate: float | None, speedup: float | None) -> str:
    if speedup:
        return f"the trace at {speedup:g}x"
    return f"{rate:g} requests/s" if rate else f"concurrency {concurrency:,}"


def _bracket(kind: Search, levels: list[Level]) -> tuple[Level | None, Level | None, bool]:
    """The levels on either side of the answer, and whether the load has been raised past it."""
    usable = _usable(levels)
    if kind is Search.SLO:
        past = [level for level in usable if not (level.goodput and level.goodput.meets_slo)]
        is_bounded = bool(past)
    else:
        best = max((level.output_tokens_per_s for level in usable), default=0)
        past = [level for level in usable if level.output_tokens_per_s >= _KNEE_SHARE * best]
        is_bounded = len(usable) > 1 and _has_stopped_rising(usable)
    if not is_bounded:
        return usable[-1] if usable else None, None, False
    below = usable[: usable.index(past[0])]
    return below[-1] if below else None, past[0], True


def _has_stopped_rising(levels: list[Level]) -> bool:
    top = levels[-1]
    lower = next((level for level in reversed(levels) if 1.5 * _amount(level) <= _amount(top)), levels[-2])
    gain = top.output_tokens_per_s / max(lower.output_tokens_per_s, 1e-9)
    return is_flat(gain, _amount(top) / _amount(lower)) or top.is_failing
