"""A step's time on the device and on the host, and its memory, fitted to a profile."""

import bisect
import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from batchscope.engine.memory import GIB
from batchscope.engine.simulator.profile import MeasuredStep, Profile
from batchscope.engine.simulator.step_shape import StepShape

# A matmul costs about the same up to a hundred-odd rows, while reading the weights bounds it, and grows
# linearly from a few hundred. Each span between knees has a slope of its own.
_FEW_KNEES_ROWS = [0, 128, 256, 512]
_DETAILED_STEPS = 40  # enough for a knee at each measured size, and for the finer terms
_HEAD_KNEE_ROWS = 256
_MEMORY_TERMS = 3
_RIDGE = 1e-10
# A GPU's matmuls take rows by the tile. Smaller steps are measured closely enough to show it.
_TILE_ROWS, _LEAST_TILED_ROWS = 128, 1024
_LAUNCH_KNEES_ROWS = (64, 128, 256)  # up to each, other kernels run, whose launches cost more

_Terms = Callable[[StepShape], tuple[float, ...]]


class DeviceTime:
    """A rising line through the step's rows, padding included, plus a cost for each kind of attention."""

    def __init__(self, steps: list[MeasuredStep]) -> None:
        steps = [step for step in steps if not step.waits_for_host]
        shapes = [StepShape.of_measured(step) for step in steps]
        is_detailed = len(steps) >= _DETAILED_STEPS
        with_sharing = {shape.has_long_prompts for shape in shapes if shape.reread_kv_tokens}
        self._terms: _Terms = partial(_fine_terms, with_sharing) if is_detailed else _coarse_terms
        self._tile_rows = _TILE_ROWS if any(shape.graph_rows for shape in shapes) else 1
        sizes = sorted(set(map(self._rows, shapes)))
        # The last slope carries on beyond what was measured, so it must rest on a long span.
        knees = sizes if is_detailed else _FEW_KNEES_ROWS
        self._knees = [0, *(rows for rows in knees if sizes[0] < rows <= sizes[-1] // 2)]
        spans = list(itertools.pairwise([*self._knees, np.inf]))
        rows = np.array([self._rows(shape) for shape in shapes])
        in_spans = np.clip(rows[:, None] - self._knees, 0, [top - knee for knee, top in spans])
        table = np.column_stack([np.ones(len(shapes)), in_spans, [self._terms(shape) for shape in shapes]])
        fixed_ms, *costs_ms = _fit(table, [step.ms for step in steps])
        self._slopes_ms, self._costs_ms = costs_ms[: len(spans)], costs_ms[len(spans) :]
        rises_ms = (slope * (top - knee) for slope, (knee, top) in zip(costs_ms, spans[:-1], strict=False))
        self._at_knees_ms = list(itertools.accumulate(rises_ms, initial=fixed_ms))

    def ms(self, shape: StepShape) -> float:
        rows = self._rows(shape)
        span = bisect.bisect_right(self._knees, rows) - 1
        matmuls_ms = self._at_knees_ms[span] + self._slopes_ms[span] * (rows - self._knees[span])
        return matmuls_ms + _dot(self._costs_ms, self._terms(shape))

    def _rows(self, shape: StepShape) -> int:
        if shape.graph_rows or shape.rows < _LEAST_TILED_ROWS:
            return shape.rows
        return -(-shape.rows // self._tile_rows) * self._tile_rows


class HostTime:
    """The host's work for a step, and the part of it that the device waits for without overlap."""

    def __init__(self, steps: list[MeasuredStep]) -> None:
        busy = [(step, step.host_ms, step.host_ms) for step in steps if step.host_ms is not None]
        # It is the difference of two times as long as the step, and so errs as they do.
        idle = [(step, step.idle_ms, step.ms) for step in steps if step.idle_ms is not None]
        self._terms = partial(_host_terms, sum(not step.graph_rows for step, _, _ in busy) >= _DETAILED_STEPS)
        self._busy_costs_ms, self._idle_costs_ms = self._fit(busy), self._fit(idle)
        self.is_known = bool(self._busy_costs_ms or self._idle_costs_ms)

    def ms(self, shape: StepShape) -> tuple[float, float]:
        """Before the device can start, and after."""
        terms = self._terms(shape)
        before_ms = _dot(self._idle_costs_ms, terms)
        return before_ms, max(0.0, _dot(self._busy_costs_ms, terms) - before_ms)

    def _fit(self, timed: list[tuple[MeasuredStep, float, float]]) -> list[float]:
        """Each step comes with its time, and the time that its error is relative to."""
        if not timed:
            return []
        steps, measured, sizes = zip(*timed, strict=True)
        rows = [self._terms(StepShape.of_measured(step)) for step in steps]
        width = max(map(len, rows))
        return _fit([row + (0,) * (width - len(row)) for row in rows], measured, sizes)


def step_bytes(profile: Profile, tokens: int, requests: int) -> int:
    """Without measurements, the model's shape gives it."""
    if not (points := profile.step_memory):
        return profile.config.step_values(tokens, requests) * profile.value_bytes
    # The logits and the layers' activations take memory in turn, and the longest steps show the latter alone.
    points, layers_gib = sorted(points, key=lambda point: point.tokens), 0.0
    if len(points) > _MEMORY_TERMS + 1 and (last := points[-1]).tokens > (before := points[-2]).tokens:
        slope_gib = (last.gib - before.gib) / (last.tokens - before.tokens)
        points, layers_gib = points[:-1], last.gib + slope_gib * (tokens - last.tokens)
    costs_gib = _fit([[1, point.tokens, point.requests] for point in points], [point.gib for point in points])
    return int(GIB * max(layers_gib, _dot(costs_gib, (1, tokens, min(tokens, requests)))))


def _coarse_terms(shape: StepShape) -> tuple[float, ...]:
    requests, kv_tokens = shape.decodes + shape.prompts, shape.decode_kv_tokens + shape.prompt_kv_tokens
    return requests, kv_tokens, shape.attended_pairs


def _fine_terms(with_sharing: set[bool], shape: StepShape) -> tuple[float, ...]:
    """`with_sharing` says whether shared prefixes were measured beside long prompts, and without any."""
    is_long = shape.has_long_prompts  # another kernel then runs them, with the decodes beside it
    # The device's cache serves much of what another request has just read.
    reread = min(shape.reread_kv_tokens, shape.decode_kv_tokens) if is_long in with_sharing else 0
    return (
        shape.decodes,
        (shape.decode_kv_tokens - reread) * (not is_long),
        (shape.decode_kv_tokens - reread) * is_long,
        reread * (not is_long),
        reread * is_long,
        shape.prompts > 0,
        shape.prompts,
        shape.prompt_kv_tokens * (not is_long),
        shape.prompt_kv_tokens * is_long,
        is_long,
        shape.attended_pairs * (not is_long),
        shape.attended_pairs * is_long,
        shape.yields,
        max(0, shape.yields - _HEAD_KNEE_ROWS),
        # A graph cannot leave the rows that yield nothing out of its last layer.
        shape.graph_rows and shape.graph_rows - shape.yields,
        not shape.graph_rows,
    )


def _host_terms(is_detailed: bool, shape: StepShape) -> tuple[float, ...]:
    every = (
        1,
        shape.decodes,
        shape.decode_kv_tokens,
        shape.prompts,
        shape.prompt_tokens,
        shape.prompt_kv_tokens,
    )
    if shape.graph_rows:
        return every  # the other costs are of launching each kernel
    if not is_detailed:
        return *every, 1, shape.has_long_prompts
    few_rows = (shape.rows <= rows for rows in _LAUNCH_KNEES_ROWS)
    is_mixed = shape.decodes > 0 and shape.prompts > 0
    return *every, 1, is_mixed, shape.has_long_prompts, shape.decodes == 0, *few_rows


def _fit(table: ArrayLike, measured: Sequence[float], sizes: Sequence[float] = ()) -> list[float]:
    """Each column's cost, for the least error relative to `sizes`, or else to what was measured."""
    weights = 1 / np.array(sizes or measured)
    terms = np.array(table, dtype=float) * weights[:, None]
    scale = np.maximum(terms.max(axis=0), 1e-12)
    kept, terms = terms.any(axis=0), terms / scale
    # The normal equations are many times quicker than lstsq. The ridge shares a cost among equal columns.
    products, targets = terms.T @ terms + _RIDGE * np.eye(len(kept)), terms.T @ (weights * measured)
    while True:  # a negative cost would make more work take less: drop that term and fit again
        costs = np.zeros(len(kept))
        costs[kept] = np.linalg.solve(products[np.ix_(kept, kept)], targets[kept])
        if costs.min() >= 0:
            return [float(cost) for cost in costs / scale]
        kept[costs.argmin()] = False


def _dot(costs: Sequence[float], terms: Sequence[float]) -> float:
    return float(sum(map(operator.mul, costs, terms)))
