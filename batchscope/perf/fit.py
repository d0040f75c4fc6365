"""The model, fitted to whatever was measured of one server, and how sure it then is."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from batchscope.perf.demand import Demand
from batchscope.perf.deployment import Deployment
from batchscope.perf.predict import predict
from batchscope.perf.prior import PRIOR, SERVER_DEVIATIONS, Constants
from batchscope.perf.roofline import Step
from batchscope.perf.step_time import StepTime

Array = NDArray[np.float64]
_Z = 1.645  # nine in ten lie within so many deviations
# How far the model stays from a measurement even when it is right, as deviations of logarithms.
_NOISE, _TTFT_NOISE = 0.025, 0.25
_MOST_DEVIATIONS = 10
_TOLERANCE = 3e-3
_CARRIED_SHARE = 0.5


@dataclass(frozen=True)
class MeasuredLoad:
    deployment: Deployment
    demand: Demand
    output_tokens_per_s: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    median_gap_ms: float | None = None

    def errors(self, constants: Constants) -> Iterator[tuple[float, float]]:
        """For each figure, the model's over the measured one, and the noise in that."""
        forecast = predict(self.deployment, self.demand, constants)
        for name in ("output_tokens_per_s", "ttft_ms", "tpot_ms", "median_gap_ms"):
            if measured := getattr(self, name):
                yield (
                    min(getattr(forecast, name) / measured, 1e6),
                    _TTFT_NOISE if name == "ttft_ms" else _NOISE,
                )


@dataclass(frozen=True)
class TimedStep:
    deployment: Deployment
    step: Step
    ms: float

    def errors(self, constants: Constants) -> Iterator[tuple[float, float]]:
        yield StepTime(self.deployment, constants).ms(self.step) / self.ms, _NOISE


Measurement = MeasuredLoad | TimedStep


@dataclass(frozen=True)
class PerfModel:
    constants: Constants = PRIOR
    deviations: Mapping[str, float] = field(default_factory=lambda: SERVER_DEVIATIONS)
    covariance: Array | None = None  # of those constants' logarithms, each over its deviation
    misfit: float = 0.0  # of the last fit: minus the logarithm of its likelihood

    def fit(self, measurements: Sequence[Measurement]) -> Self:
        def errors(constants: Constants) -> Array:
            pairs = (pair for each in measurements for pair in each.errors(constants))
            return np.array([math.log(ratio) / noise for ratio, noise in pairs])

        return self.minimizing(errors) if measurements else self

    def minimizing(self, errors: Callable[[Constants], Array]) -> Self:
        """The constants move as little as the errors allow. One that is far off has little pull."""
        from scipy.optimize import least_squares

        def misfits(offsets: Array) -> Array:
            return np.concatenate([_softened(errors(self._moved(offsets))), offsets])

        found = least_squares(
            misfits, np.zeros(len(self.deviations)), method="lm", x_scale=1, ftol=_TOLERANCE
        )
        return type(self)(
            self._moved(found.x), self.deviations, np.linalg.inv(found.jac.T @ found.jac), float(found.cost)
        )

    def carried(self, share: float = _CARRIED_SHARE) -> Self:
        """For another card or model: some of what sets a server apart is its own, and some its hardware's."""
        constants = (
            prior ** (1 - share) * own**share for own, prior in zip(self.constants, PRIOR, strict=True)
        )
        return type(self)(Constants(*constants)._replace(pool_share=1.0), self.deviations)

    def spread(self, figures: Callable[[Constants], Sequence[float]]) -> tuple[Array, Array, Array]:
        """Each figure, and the logarithms of how far the doubt in the constants takes it down and up."""
        best = np.array(figures(self.constants))
        with np.errstate(invalid="ignore", divide="ignore"):
            moves = np.log([[figures(each) for each in pair] for pair in self._extremes]) - np.log(best)
        moves = np.where(np.isnan(moves), 0, moves)
        down, up = (np.linalg.norm((sign * moves).max(axis=1).clip(min=0), axis=0) for sign in (-1, 1))
        return best, down, up

    @cached_property
    def _extremes(self) -> list[tuple[Constants, Constants]]:
        covariance = np.eye(len(self.deviations)) if self.covariance is None else self.covariance
        variances, directions = np.linalg.eigh(covariance)
        return [
            (self._moved(-offsets), self._moved(offsets))
            for offsets in (directions * _Z * np.sqrt(variances.clip(min=0))).T
        ]

    def _moved(self, offsets: Array) -> Constants:
        return self.constants._replace(
            **{
                name: getattr(self.constants, name) * math.exp(offset * deviation)
                for (name, deviation), offset in zip(
                    self.deviations.items(),
                    offsets.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).tolist(),
                    strict=True,
                )
            }
        )


def _softened(errors: Array) -> Array:
    """Their squares grow as the errors' up to two deviations, and then in proportion."""
    return np.asarray(errors * np.sqrt(2 / (1 + np.sqrt(1 + errors**2 / 4))))
