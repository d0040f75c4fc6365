"""What a fix should give: the model is fitted to the server as it ran, and asked again with the fix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from batchscope.analysis.gain import deployments, wording
from batchscope.analysis.gain.observed import Observed
from batchscope.analysis.gain.scenarios import LIMIT_THE_BATCH, Scenario, scenarios
from batchscope.analysis.period import Period
from batchscope.analysis.rules import batch_size, token_budget
from batchscope.analysis.rules.base import Verdict
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import Array
from batchscope.perf.hints import Hints
from batchscope.perf.predict import predict, step_of
from batchscope.perf.prior import Constants
from batchscope.perf.step_time import StepTime
from batchscope.records.finding import Cause, PredictedPoint, Prediction, Range

_FIXABLE = (*LIMIT_THE_BATCH, Cause.HOST_BOUND, Cause.PREFILL_INTERFERENCE)
# What even a fitted model misses, as logarithms: of each figure, and as a share of its change.
_NOISE, _NOISE_OF_CHANGE = np.array([0.055, 0.055, 0.6, 0.1]), 0.035
_WAITS_NOISE = np.array([0, 0.3, 0, 0])  # more under arrivals, whose queue is seen only so far
_STALL_NOISE = 0.3
_CURVE_STEPS = 8


@dataclass(frozen=True)
class Pricer:
    observed: Observed
    hints: Hints

    def price(self, verdicts: Sequence[Verdict]) -> Prediction | None:
        """The last one's fix, once those before it are made. None where there is no fix."""
        observed, verdict, period = self.observed, verdicts[-1], self.observed.period
        if verdict.cause not in _FIXABLE:
            return None
        useless = _useless_knobs(period, verdict) if period else []
        if not observed.clients or (verdict.cause in LIMIT_THE_BATCH and observed.hides_its_queue):
            missing = "the number of clients, which the evidence does not show: give --concurrency"
            return wording.lacking(missing, useless)
        if verdict.cause in LIMIT_THE_BATCH and not observed.batch:
            return wording.lacking("a look at the server under load", useless)
        verdicts = [each for each in verdicts if each.cause in _FIXABLE]
        throughput, *latencies = self._ratios(verdicts)
        assert throughput
        if verdict.cause is not Cause.PREFILL_INTERFERENCE:  # lifting a limit takes no throughput away
            best = max(1.0, throughput.best or 0)
            least = min(1.0, best * math.exp(-_NOISE[0]))
            throughput = Range(max(least, throughput.low), max(best / least, throughput.high), best)
        main, now = self._scenarios[0], observed.tokens_per_s if len(verdicts) == 1 else None
        after, now = main.after(verdicts), now and now * (observed.engines if observed.level else 1)
        return wording.of_ratios(
            throughput,
            latencies,
            now,
            stall_ms=_stall_ms(main, after) if verdict.cause is Cause.PREFILL_INTERFERENCE else None,
            curve=_curve(main, after, throughput, now) if now and verdict.cause in LIMIT_THE_BATCH else [],
            assumptions=wording.assumptions(observed, self._hints, main.demand, after, verdicts),
            no_gain_from=useless,
        )

    def _ratios(self, verdicts: Sequence[Verdict]) -> list[Range | None]:
        """Of each figure. The doubts of the constants, the scenarios and the noise are independent."""
        main, *others = self._scenarios
        best, down, up = main.model.spread(_ratios_of(main, verdicts))
        ratios = [best, *(_ratios_of(each, verdicts)(each.model.constants) for each in others)]
        moves = np.nan_to_num(np.log(np.array(ratios) / best))
        noise = np.hypot(
            _NOISE + _NOISE_OF_CHANGE * np.abs(np.log(best)), _WAITS_NOISE * (not main.demand.clients)
        )
        lows = best * np.exp(-np.linalg.norm([down, moves.min(axis=0), noise], axis=0))
        highs = best * np.exp(np.linalg.norm([up, moves.max(axis=0), noise], axis=0))
        ends = zip(lows.tolist(), highs.tolist(), best.tolist(), strict=True)
        return [None if math.isnan(each[2]) else Range(*each) for each in ends]

    @cached_property
    def _hints(self) -> Hints | None:
        period = self.observed.period
        return deployments.fitting(
            deployments.with_settings(self.hints, period.settings) if period else self.hints
        )

    @cached_property
    def _scenarios(self) -> list[Scenario]:
        return scenarios(self.observed, self._hints or Hints())


def _ratios_of(scenario: Scenario, verdicts: Sequence[Verdict]) -> Callable[[Constants], list[float]]:
    """With the last of these fixes, over without it. A wait that has no bound has no ratio."""
    before, after = scenario.after(verdicts[:-1]) if verdicts[1:] else None, scenario.after(verdicts)

    def ratios(constants: Constants) -> list[float]:
        pairs = zip(scenario.figures(after, constants), scenario.figures(before, constants), strict=True)
        return [new / old if math.isfinite(new + old) else math.nan for new, old in pairs]

    return ratios


def _stall_ms(scenario: Scenario, after: Deployment) -> Range:
    """A step with a whole chunk."""
    decodes = predict(after, scenario.demand, scenario.model.constants).life.decodes
    step = step_of(after, scenario.demand, decodes, max(1, after.max_num_tokens - decodes))
    best, down, up = scenario.model.spread(lambda constants: [StepTime(after, constants).ms(step)])
    return Range(
        *(
            float(best[0] * math.exp(move))
            for move in (-math.hypot(down[0], _STALL_NOISE), math.hypot(up[0], _STALL_NOISE), 0)
        )
    )


def _curve(scenario: Scenario, after: Deployment, ratio: Range, now: float) -> list[PredictedPoint]:
    """From today's batch up to the load. The doubt grows with the gain."""
    top, start = scenario.demand.clients, scenario.observed.batch
    if not (top and start and ratio.best):
        return []
    loads = sorted({math.ceil(load) for load in np.linspace(min(start, top), top, _CURVE_STEPS + 1)})
    rates: Array = np.array(
        [
            predict(after, replace(scenario.demand, clients=load), scenario.model.constants).requests_per_s
            for load in loads
        ]
    )
    rates *= now * ratio.best / rates[-1]
    shares = np.interp(loads, [loads[0] - 1, top], [0.3, 1])
    return [
        PredictedPoint(
            *(rate * (end / ratio.best) ** share for end in (ratio.low, ratio.high, ratio.best)),
            concurrency=load * scenario.observed.engines,
        )
        for load, rate, share in zip(loads, rates.tolist(), shares.tolist(), strict=True)
    ]


def _useless_knobs(period: Period, verdict: Verdict) -> list[str]:
    """A limit that the rules rule out gives nothing when raised."""
    return [
        knob.name
        for cause, knob, rule in (
            (Cause.TOKEN_BUDGET_CAP, period.dialect.max_num_tokens, token_budget),
            (Cause.BATCH_SIZE_CAP, period.dialect.max_batch_size, batch_size),
        )
        if verdict.cause not in (cause, Cause.PREFILL_INTERFERENCE) and rule.rule_out(period)
    ]
