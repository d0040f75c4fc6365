"""What a fix should give: the model is fitted to the server as it ran, and asked again with the fix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from batchscope.analysis import ceilings
from batchscope.analysis.gain import deployments, wording
from batchscope.analysis.gain.observed import Lengths, Observed
from batchscope.analysis.period import Period
from batchscope.analysis.rules import batch_size, token_budget
from batchscope.analysis.rules.base import Verdict
from batchscope.perf.demand import Demand
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import Array, MeasuredLoad, PerfModel
from batchscope.perf.hints import Hints
from batchscope.perf.predict import Forecast, predict, step_of
from batchscope.perf.prior import PRIOR, SERVER_DEVIATIONS, Constants
from batchscope.perf.step_time import StepTime
from batchscope.records.finding import Cause, PredictedPoint, Prediction, Range

_LIMIT_THE_BATCH = (
    *ceilings.OF_THE_POOL,
    Cause.BATCH_SIZE_CAP,
    Cause.TOKEN_BUDGET_CAP,
    Cause.STATIC_BATCHING,
    Cause.FRONTEND_SERIALIZED,
    Cause.CLIENT_LIMITED,
)
_FIXABLE = (*_LIMIT_THE_BATCH, Cause.HOST_BOUND, Cause.PREFILL_INTERFERENCE)
_UNKNOWN = {"slowdown": 0.6, "matmul_efficiency": 0.3, "kv_efficiency": 0.5, "activation_passes": 0.9}
_ON_A_CPU = {"slowdown": 1.5, "matmul_efficiency": 0.7, "request_ms": 3.0}
_ANY_SPEED = 2.0
_GOOD_FIT = 1.5  # with it, no other model is tried
_PLAUSIBLE = 1.0  # a candidate whose misfit is larger by more is ruled out
# What the model misses even when it is fitted: so much, and so much of the gain's logarithm.
_NOISE, _NOISE_OF_GAIN = 0.06, 0.07
_TTFT_NOISE = 0.6
_OTHER_PROMPTS = 3  # guessed prompts may be this many times longer or shorter
_CURVE_STEPS = 8


@dataclass(frozen=True)
class _Scenario:
    """One reading of the evidence, with the model fitted to it."""

    observed: Observed
    deployment: Deployment
    demand: Demand
    ran: MeasuredLoad
    model: PerfModel

    @classmethod
    def fitted(
        cls, observed: Observed, deployment: Deployment, lengths: Lengths, is_known: bool
    ) -> "_Scenario":
        demand = observed.demand(lengths)
        if observed.period:
            deployment = deployments.with_seen_pool(deployment, observed.period, demand)
        ran = observed.as_it_ran(deployment, demand)
        model = PerfModel(PRIOR, _deviations(observed, ran.deployment, is_known)).fit(
            [ran, *observed.others(deployment, demand)]
        )
        return cls(observed, deployment, demand, ran, model)

    def after(self, verdicts: Sequence[Verdict]) -> Deployment:
        period, deployment = self.observed.period, self.deployment
        if not any(verdict.cause in _LIMIT_THE_BATCH for verdict in verdicts):
            deployment = self.ran.deployment
        for verdict in verdicts:
            deployment = deployments.fixed(deployment, period, verdict)
        limits = deployments.other_limits(period, list(verdicts)) if period and verdicts else []
        return replace(
            deployment, max_batch_size=min([deployment.max_batch_size, *(most for most, _ in limits)])
        )

    def ratios(self, verdicts: Sequence[Verdict], constants: Constants) -> list[float]:
        """Of throughput, latency, TTFT and ITL: with the last of these fixes, over without it."""
        after = _figures(predict(self.after(verdicts), self.demand, constants))
        if len(verdicts) > 1:
            before = _figures(predict(self.after(verdicts[:-1]), self.demand, constants))
        else:
            before = self._now(constants)
        return [
            new / old if old and math.isfinite(new + old) else math.nan
            for new, old in zip(after, before, strict=True)
        ]

    def _now(self, constants: Constants) -> list[float]:
        modelled, level = (
            _figures(predict(self.ran.deployment, self.ran.demand, constants)),
            self.observed.level,
        )
        if self.demand.rate_per_s and (period := self.observed.period) and not level:
            waiting = period.mean_active - (
                self.ran.demand.clients or 0
            )  # a growing queue is not at its peak
            modelled[1:3] = (
                max(modelled[3], ms + 1e3 * waiting * self.demand.output.mean / modelled[0])
                for ms in modelled[1:3]
            )
        means = (
            [stats.mean for stats in (level.latency_ms, level.ttft_ms, level.itl_ms)] if level else [None] * 3
        )
        return [
            seen or guess for seen, guess in zip([self.observed.tokens_per_s, *means], modelled, strict=True)
        ]


def _deviations(observed: Observed, deployment: Deployment, is_known: bool) -> dict[str, float]:
    """How far this server may be from the one that stands for it."""
    unused = (
        ["pool_share"]
        + ["hop_ms"] * (deployment.tp == 1)
        + ["expert_efficiency"] * (not deployment.shape.experts)
    )
    known = {name: value for name, value in SERVER_DEVIATIONS.items() if name not in unused}
    if is_known:
        return known
    if deployment.card is deployments.CPU:
        return known | _UNKNOWN | _ON_A_CPU
    # Unless it may be the host's or a CPU's, the measured speed alone says how fast the device is.
    is_devices = deployment.max_graph_tokens >= (observed.batch or 0) and not deployments.may_be_on_cpu(
        observed.period
    )
    return known | _UNKNOWN | ({"slowdown": _ANY_SPEED} if is_devices and observed.tokens_per_s else {})


def _figures(forecast: Forecast) -> list[float]:
    return [forecast.output_tokens_per_s, forecast.latency_ms, forecast.ttft_ms, forecast.tpot_ms]


@dataclass(frozen=True)
class Pricer:
    observed: Observed
    hints: Hints

    def price(self, verdicts: Sequence[Verdict]) -> Prediction | None:
        """The last one's fix, once those before it are made. None where there is no fix."""
        observed, verdict, period = self.observed, verdicts[-1], self.observed.period
        if verdict.cause not in _FIXABLE:
            return None
        verdicts = [each for each in verdicts if each.cause in _FIXABLE]
        useless = _useless_knobs(period, verdict) if period else []
        lifts_batch = verdict.cause in _LIMIT_THE_BATCH and verdict.cause is not Cause.TOKEN_BUDGET_CAP
        is_queue_hidden = (
            lifts_batch and period and period.samples and observed.clients == period.typical.scheduled
        )
        if not observed.clients or is_queue_hidden:
            return wording.lacking(
                "the number of clients, which the evidence does not show: give --concurrency", useless
            )
        main, *others = self._scenarios
        best, down, up = main.model.spread(lambda constants: main.ratios(verdicts, constants))
        moves = np.log([best, *(each.ratios(verdicts, each.model.constants) for each in others)] / best)
        noise = _NOISE + _NOISE_OF_GAIN * np.abs(np.log(best)) + [0, 0, _TTFT_NOISE, 0]
        down = np.linalg.norm([down, np.nan_to_num(moves).min(axis=0), noise], axis=0)
        up = np.linalg.norm([up, np.nan_to_num(moves).max(axis=0), noise], axis=0)
        low, high = best * np.exp(-down), best * np.exp(up)
        if verdict.cause is not Cause.PREFILL_INTERFERENCE:  # lifting a limit takes no throughput away
            best[0], low[0], high[0] = (
                max(1, best[0]),
                max(math.exp(-_NOISE), low[0]),
                max(math.exp(_NOISE), high[0]),
            )
        ranges = [
            None if math.isnan(each[2]) else Range(*each)
            for each in zip(*map(np.ndarray.tolist, (low, high, best)), strict=True)
        ]
        throughput, after = ranges[0], main.after(verdicts)
        assert throughput
        now = observed.tokens_per_s if len(verdicts) == 1 else None
        now = now and now * (observed.engines if observed.level else 1)
        return wording.of_ratios(
            throughput,
            ranges[1:],
            now,
            stall_ms=_stall_ms(main, after) if verdict.cause is Cause.PREFILL_INTERFERENCE else None,
            curve=_curve(main, after, throughput, now) if now and verdict.cause in _LIMIT_THE_BATCH else [],
            assumptions=wording.assumptions(observed, self._hints, main.demand, after, verdicts),
            no_gain_from=useless,
        )

    @cached_property
    def _hints(self) -> Hints:
        period = self.observed.period
        return deployments.with_settings(self.hints, period.settings) if period else self.hints

    @cached_property
    def _scenarios(self) -> list[_Scenario]:
        """The likeliest first."""
        observed, lengths, is_known = (
            self.observed,
            self.observed.lengths,
            bool(self._hints.shape and deployments.likely_cards(self._hints, self.observed.period)),
        )
        found: list[_Scenario] = []
        for deployment in deployments.candidates(self._hints, observed.period):
            if (
                not found
                or found[0].model.misfit > _GOOD_FIT
                or deployment.card is not found[0].deployment.card
            ):
                found.append(_Scenario.fitted(observed, deployment, lengths, is_known))
        usual = found[0]
        found.sort(key=lambda each: each.model.misfit + _PLAUSIBLE * (each is not usual))
        found = [each for each in found if each.model.misfit <= found[0].model.misfit + _PLAUSIBLE]
        for factor in (_OTHER_PROMPTS, 1 / _OTHER_PROMPTS) if lengths.is_guessed else ():
            other = replace(lengths, output=max(2, lengths.output * factor))
            found.append(_Scenario.fitted(observed, found[0].deployment, other, is_known))
        return found


def _stall_ms(scenario: _Scenario, after: Deployment) -> Range:
    """A step with a whole chunk."""
    decodes = predict(after, scenario.demand, scenario.model.constants).life.decodes
    step = step_of(after, scenario.demand, decodes, max(1, after.max_num_tokens - decodes))
    best, down, up = scenario.model.spread(lambda constants: [StepTime(after, constants).ms(step)])
    return Range(
        *(float(best[0] * math.exp(move)) for move in (-math.hypot(down[0], 0.3), math.hypot(up[0], 0.3), 0))
    )


def _curve(scenario: _Scenario, after: Deployment, ratio: Range, now: float) -> list[PredictedPoint]:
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
