"""A step's time on the device and on the host, and its memory, fitted to a profile."""

import bisect
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from batchscope.engine.memory import GIB
from batchscope.engine.simulator.profile import MeasuredStep, Profile
from batchscope.engine.simulator.step_shape import StepShape

# A matmul costs about the same up to a hundred-odd rows, while reading the weights bounds it, and grows
# linearly from a few hundred. Each span between knees has a slope of its own.
_FEW_KNEES_ROWS = [0, 128, 256, 512]
_DETAILED_STEPS = 40  # enough for a knee at each measured size, and for the finer terms
_HEAD_KNEE_ROWS = 256
_LEAST_MS = 0.05  # errors are relative, and so would be huge around a time of 0

_Terms = Callable[[StepShape], tuple[float, ...]]


class DeviceTime:
    """A rising line through the step's rows, padding included, plus a cost for each kind of attention."""

    def __init__(self, steps: list[MeasuredStep]) -> None:
        steps = [step for step in steps if not step.waits_for_host]
        shapes = [StepShape.of_measured(step) for step in steps]
        is_detailed = len(steps) >= _DETAILED_STEPS
        self._terms: _Terms = _fine_terms if is_detailed else _coarse_terms
        sizes = sorted({shape.rows for shape in shapes})
        # The last slope carries on beyond what was measured, so it must rest on a long span.
        knees = sizes if is_detailed else _FEW_KNEES_ROWS
        self._knees = [0, *(rows for rows in knees if sizes[0] < rows <= sizes[-1] // 2)]
        spans = list(itertools.pairwise([*self._knees, np.inf]))
        table = [
            [1, *(max(0, min(shape.rows, top) - knee) for knee, top in spans), *self._terms(shape)]
            for shape in shapes
        ]
        fixed_ms, *costs_ms = _fit(table, [step.ms for step in steps])
        self._slopes_ms, self._costs_ms = costs_ms[: len(spans)], costs_ms[len(spans) :]
        rises_ms = (slope * (top - knee) for slope, (knee, top) in zip(costs_ms, spans[:-1], strict=False))
        self._at_knees_ms = list(itertools.accumulate(rises_ms, initial=fixed_ms))

    def ms(self, shape: StepShape) -> float:
        rows = shape.rows
        span = bisect.bisect_right(self._knees, rows) - 1
        matmuls_ms = self._at_knees_ms[span] + self._slopes_ms[span] * (rows - self._knees[span])
        return matmuls_ms + _dot(self._costs_ms, self._terms(shape))


class HostTime:
    """The host's work for a step, and the part of it that the device waits for without overlap."""

    def __init__(self, steps: list[MeasuredStep]) -> None:
        self._busy_costs_ms = _fit_host([(s, s.host_ms) for s in steps if s.host_ms is not None])
        self._idle_costs_ms = _fit_host([(s, s.idle_ms) for s in steps if s.idle_ms is not None])
        self.is_known = bool(self._busy_costs_ms or self._idle_costs_ms)

    def ms(self, shape: StepShape) -> tuple[float, float]:
        """Before the device can start, and after."""
        terms = _host_terms(shape)
        before_ms = _dot(self._idle_costs_ms, terms)
        return before_ms, max(0.0, _dot(self._busy_costs_ms, terms) - before_ms)


def step_bytes(profile: Profile, tokens: int, requests: int) -> int:
    """Without measurements, the model's shape gives it."""
    if not (points := profile.step_memory):
        return profile.config.step_values(tokens, requests) * profile.value_bytes
    costs_gib = _fit([[1, point.tokens, point.requests] for point in points], [point.gib for point in points])
    return int(GIB * _dot(costs_gib, (1, tokens, min(tokens, requests))))


def _coarse_terms(shape: StepShape) -> tuple[float, ...]:
    requests, kv_tokens = shape.decodes + shape.prompts, shape.decode_kv_tokens + shape.prompt_kv_tokens
    return requests, kv_tokens, shape.attended_pairs


def _fine_terms(shape: StepShape) -> tuple[float, ...]:
    is_long = shape.has_long_prompts  # another kernel then runs them, with the decodes beside it
    return (
        shape.decodes,
        shape.decode_kv_tokens * (not is_long),
        shape.decode_kv_tokens * is_long,
        shape.prompts > 0,
        shape.prompts,
        shape.prompt_kv_tokens,
        shape.attended_pairs * (not is_long),
        shape.attended_pairs * is_long,
        shape.yields,
        max(0, shape.yields - _HEAD_KNEE_ROWS),
        # A graph cannot leave the rows that yield nothing out of its last layer.
        shape.graph_rows and shape.graph_rows - shape.yields,
        not shape.graph_rows,
    )


def _host_terms(shape: StepShape) -> tuple[float, ...]:
    return (
        1,
        shape.decodes,
        shape.decode_kv_tokens,
        shape.prompts,
        shape.prompt_tokens,
        not shape.graph_rows,
        shape.has_long_prompts,
    )


def _fit_host(timed: list[tuple[MeasuredStep, float]]) -> list[float]:
    table = [_host_terms(StepShape.of_measured(step)) for step, _ in timed]
    return _fit(table, [max(_LEAST_MS, ms) for _, ms in timed]) if timed else []


def _fit(table: Sequence[Sequence[float]], measured: list[float]) -> list[float]:
    """Each column's cost, for the least relative error."""
    terms = np.array(table, dtype=float) / np.array(measured)[:, None]
    scale = np.maximum(terms.max(axis=0), 1e-12)
    kept = terms.any(axis=0)
    while True:  # a negative cost would make more work take less: drop that term and fit again
        costs = np.zeros(len(kept))
        costs[kept] = np.linalg.lstsq((terms / scale)[:, kept], np.ones(len(measured)), rcond=None)[0]
        if costs.min() >= 0:
            return [float(cost) for cost in costs / scale]
        kept[costs.argmin()] = False


def _dot(costs: Sequence[float], terms: Sequence[float]) -> float:
    return float(sum(map(operator.mul, costs, terms)))
