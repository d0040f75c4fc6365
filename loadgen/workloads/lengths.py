"""Lengths in tokens, fixed or drawn from a distribution."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from batchscope.errors import InputError

_LONGEST = 10_000_000
_COUNT = r"[1-9]\d{0,6}"
_WEIGHTED = rf"{_COUNT}:(?:\d{{1,9}}(?:\.\d{{1,9}})?)"
_FORMS = (
    "128, 64-256 (uniform), normal:512,100 or lognormal:512,400 (mean, deviation), or 128:9,8000:1 (weights)"
)


@dataclass(frozen=True)
class Lengths:
    mean: float
    most: int | None  # None where there is no bound
    _draw: Callable[[random.Random], float]

    def draw(self, rng: random.Random) -> int:
        return min(_LONGEST, max(1, round(self._draw(rng))))

    @classmethod
    def parse(cls, spec: int | str, flag: str) -> Self:
        text = str(spec).replace(" ", "").lower()
        if isinstance(spec, int) or re.fullmatch(_COUNT, text, re.ASCII):
            count = int(text)
            return cls(count, count, lambda _: count)
        if found := re.fullmatch(rf"({_COUNT})-({_COUNT})", text, re.ASCII):
            low, high = sorted(map(int, found.groups()))
            return cls((low + high) / 2, high, lambda rng: rng.randint(low, high))
        if found := re.fullmatch(rf"(log)?normal:({_COUNT}),(\d{{1,7}})", text, re.ASCII):
            mean, deviation = int(found[2]), int(found[3])
            if not found[1]:
                return cls(mean, None, lambda rng: rng.gauss(mean, deviation))
            sigma = math.sqrt(math.log1p((deviation / mean) ** 2))
            return cls(mean, None, lambda rng: rng.lognormvariate(math.log(mean) - sigma**2 / 2, sigma))
        if re.fullmatch(rf"{_WEIGHTED}(?:,{_WEIGHTED})+", text, re.ASCII):
            pairs = [part.split(":") for part in text.split(",")]
            counts, weights = [int(count) for count, _ in pairs], [float(weight) for _, weight in pairs]
            if total := sum(weights):
                average = sum(count * weight for count, weight in zip(counts, weights, strict=True)) / total
                return cls(average, max(counts), lambda rng: rng.choices(counts, weights)[0])
        raise InputError(f"Bad value for {flag}: {spec!r}. The forms are {_FORMS}.")
