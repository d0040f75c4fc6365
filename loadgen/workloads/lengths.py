"""Counts and pauses, fixed or drawn from a distribution."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

from batchscope.errors import InputError
from batchscope.loadgen.workloads.rows import MOST_TOKENS
from batchscope.records.settings import LoadSettings

_WEIGHT = r"\d{1,9}(?:\.\d{1,9})?"
_UNITS_S = {"ms": 1e-3, "s": 1, "m": 60, "min": 60}


@dataclass(frozen=True)
class _Distribution:
    mean: float
    most: float | None  # None where there is no bound
    _draw: Callable[[random.Random], float]
    _NUMBER: ClassVar[str]
    _FORMS: ClassVar[str]

    @classmethod
    def parse(cls, spec: float | str, flag: str) -> Self:
        text, number = str(spec).replace(" ", "").lower(), cls._NUMBER
        if isinstance(spec, int) or re.fullmatch(number, text, re.ASCII):
            value = _value(text)
            return cls(value, value, lambda _: value)
        if found := re.fullmatch(rf"({number})-({number})", text, re.ASCII):
            low, high = sorted(map(_value, found.groups()))
            return cls((low + high) / 2, high, cls._uniform(low, high))
        found = re.fullmatch(rf"(log)?normal:({number}),(0|{number})", text, re.ASCII)
        if found and (mean := _value(found[2])):
            deviation = _value(found[3])
            if not found[1]:
                return cls(mean, None, lambda rng: rng.gauss(mean, deviation))
            sigma = math.sqrt(math.log1p((deviation / mean) ** 2))
            return cls(mean, None, lambda rng: rng.lognormvariate(math.log(mean) - sigma**2 / 2, sigma))
        if (found := re.fullmatch(rf"exponential:({number})", text, re.ASCII)) and (mean := _value(found[1])):
            return cls(mean, None, lambda rng: rng.expovariate(1 / mean))
        if re.fullmatch(rf"{number}:{_WEIGHT}(?:,{number}:{_WEIGHT})+", text, re.ASCII):
            pairs = [part.split(":") for part in text.split(",")]
            values, weights = [_value(each) for each, _ in pairs], [float(weight) for _, weight in pairs]
            if total := sum(weights):
                average = sum(each * weight for each, weight in zip(values, weights, strict=True)) / total
                return cls(average, max(values), lambda rng: rng.choices(values, weights)[0])
        raise InputError(f"Bad value for {flag}: {spec!r}. The forms are {cls._FORMS}.")

    @staticmethod
    def _uniform(low: float, high: float) -> Callable[[random.Random], float]:
        return lambda rng: rng.uniform(low, high)


class Lengths(_Distribution):
    """Of tokens, or of turns."""

    _NUMBER = r"[1-9]\d{0,6}"
    _FORMS = (
        "128, 64-256 (uniform), normal:512,100 or lognormal:512,400 (mean, deviation), exponential:512, "
        "or 128:9,8000:1 (weights)"
    )

    def draw(self, rng: random.Random) -> int:
        return min(MOST_TOKENS, max(1, round(self._draw(rng))))

    @staticmethod
    def _uniform(low: float, high: float) -> Callable[[random.Random], float]:
        return lambda rng: rng.randint(int(low), int(high))


class Pauses(_Distribution):
    _NUMBER = r"(?:\d{1,6}(?:\.\d{1,9})?|\.\d{1,9})(?:ms|s|min|m)?"
    _FORMS = (
        "2.5 (seconds), 500ms, 1-5 (uniform), normal:5,1 or lognormal:5,10 (mean, deviation), exponential:5, "
        "or 1:9,60:1 (weights)"
    )

    def draw_s(self, rng: random.Random) -> float:
        return max(0.0, self._draw(rng))


def check_distributions(load: LoadSettings) -> None:
    """So that a mistake is refused before a server or a model starts."""
    for flag, spec in (("--isl", load.isl), ("--osl", load.osl), ("--turns", load.turns)):
        Lengths.parse(spec or 1, flag)
    Pauses.parse(load.think_time or 0, "--think-time")


def _value(text: str) -> float:
    digits = text.rstrip("mins")
    return float(digits) * _UNITS_S.get(text[len(digits) :], 1)
