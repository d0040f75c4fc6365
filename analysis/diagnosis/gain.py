"""What a fix should give: the model is fitted to the server as it ran, and asked again with the fix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from batchscope.analysis.causes.base import NOTABLE, Branch, Fix, Match
from batchscope.analysis.diagnosis import deployments, wording
from batchscope.analysis.diagnosis.judge import Judgement, Verdict
from batchscope.analysis.diagnosis.observed import Observed
from batchscope.analysis.diagnosis.scenarios import Load, Scenario, scenarios
from batchscope.analysis.formats.options import normal_name
from batchscope.analysis.servers import changes
from batchscope.perf.capacity import share_within
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import Array
from batchscope.perf.hints import Hints
from batchscope.perf.predict import predict, step_of
from batchscope.perf.prior import Constants
from batchscope.perf.step_time import StepTime
from batchscope.records.finding import Cause, PredictedPoint, Prediction, Range

# What even a fitted model misses, as logarithms: of each figure, and as a share of its change.
_NOISE, _NOISE_OF_CHANGE = np.array([0.055, 0.055, 0.6, 0.1]), 0.035
_WAITS_NOISE = np.array([0, 0.3, 0, 0])  # more under arrivals, whose queue is seen only so far
_STALL_NOISE = 0.3
_CURVE_STEPS = 8
_LEAST_GOOD_SHARE = 0.01  # so that throughput decides between fixes that both miss the SLO


@dataclass(frozen=True)
class Pricer:
    judgement: Judgement

    @cached_property
    def observed(self) -> Observed:
        faults = self.judgement.faults
        allowed = min((each.requests for each in faults if each.requests), default=None)
        is_front_end = any(each.cause is Cause.FRONTEND_SERIALIZED for each in faults)
        window = next(filter(None, (each.assessment.fix.like for each in faults)), self.judgement.window)
        return Observed(
            window=window,
            is_peer=window.replica is not self.judgement.window.replica,
            is_mean=bool(window.beside and window.level and window.level.conversations)
            and [each.cause for each in faults] == [Cause.PREFIX_CACHE_MISSED],
            allowed=allowed,
            is_front_end=is_front_end,
        )

    def lacks(self, verdict: Verdict) -> str | None:
        """What its fix cannot be priced without."""
        observed, fix = self.observed, verdict.assessment.fix
        if not fix.is_modelled:
            return fix.needs or "a model of it"
        if not observed.clients or (fix.lifts_batch and observed.hides_its_queue):
            return "the number of clients, which the evidence does not show: give --concurrency"
        return "a look at the server under load" if fix.lifts_batch and not observed.batch else None

    def gain(self, verdicts: Sequence[Verdict]) -> float:
        """The likeliest of all these fixes together: in throughput or, under an SLO, in goodput."""
        main, slo = self.scenarios[0], self.judgement.window.context.slo
        after, constants = self.after(main, verdicts), main.model.constants
        ratio = main.figures(after, constants)[0] / main.figures(None, constants)[0]
        return ratio * (_LEAST_GOOD_SHARE + share_within(*after, constants, slo)["all"]) if slo else ratio

    def price(self, verdicts: Sequence[Verdict]) -> Prediction | None:
        """The last one's fix, once those before it are made."""
        observed, fix, useless = self.observed, verdicts[-1].assessment.fix, self._useless_knobs(verdicts[-1])
        if not (fix.is_modelled or fix.needs):
            # A replica that is slower than its peers has its gain in that finding, for the whole fleet.
            is_of_all = verdicts[-1].branch is Branch.SLOW_STEPS and not observed.is_peer
            return wording.of_share(verdicts[-1].share) if is_of_all else None
        if missing := self.lacks(verdicts[-1]):
            return wording.lacking(missing, useless)
        verdicts = [each for each in verdicts if not self.lacks(each)]
        throughput, *latencies = self._ratios(verdicts)
        assert throughput
        if not fix.bounds_pauses:  # lifting a limit takes no throughput away
            best = max(1.0, throughput.best or 0)
            if (throughput.best or 1) < 1 - NOTABLE:  # so the model missed, and its times are no better
                latencies = [Range(1 - NOTABLE, 1 + NOTABLE, 1), None, None]
            least = min(1.0, best * math.exp(-_NOISE[0]))
            throughput = Range(max(least, throughput.low), max(best / least, throughput.high), best)
        main, now = self.scenarios[0], observed.mean_tokens_per_s if len(verdicts) == 1 else None
        after, now = (
            self.after(main, verdicts),
            now and now * (observed.engines if observed.level or observed.window.beside else 1),
        )
        staying = {each.requests: each.assessment.allows for each in self._staying(verdicts)}
        staying[main.room_for_a_prompt(after[0])] = (
            "a prompt needs room in the budget to enter beside the decodes"
        )
        return wording.of_ratios(
            throughput,
            latencies,
            now,
            stall_ms=_stall_ms(main, after[0]) if fix.bounds_pauses else None,
            curve=_curve(main, after[0], throughput, now) if now and fix.lifts_batch else [],
            assumptions=wording.assumptions(observed, self._hints, after, verdicts, staying),
            no_gain_from=useless,
        )

    def after(self, scenario: Scenario, verdicts: Sequence[Verdict]) -> Load:
        upstream = [
            each.requests or math.inf for each in self._staying(verdicts) if each.branch is Branch.UPSTREAM
        ]
        return scenario.after(
            [self._completed(each.assessment.fix) for each in verdicts], min(upstream, default=math.inf)
        )

    def _staying(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        lifted = {cause for each in verdicts for cause in each.lifts}
        return [
            x for x in self.judgement.verdicts if x.requests and x.assessment.allows and x.cause not in lifted
        ]

    def _completed(self, fix: Fix) -> Fix:
        """A server may need its budget raised with its batch."""
        window = self.judgement.window
        if not (fix.change and fix.deployment):
            return fix
        values = changes.completed(fix.change, window.server, window.settings).set
        added = {normal_name(name): values[name] or "" for name in values.keys() - fix.change.set.keys()}
        for _, setting, budget in window.server.options.read(added):
            if setting == "max_num_tokens" and isinstance(budget, int):
                return fix.then(partial(replace, max_num_tokens=budget))
        return fix

    def _useless_knobs(self, verdict: Verdict) -> list[str]:
        """A limit that is ruled out gives nothing when raised."""
        return [
            each.assessment.fix.knob
            for each in reversed(self.judgement.verdicts)
            if each.cause in (Cause.TOKEN_BUDGET_CAP, Cause.BATCH_SIZE_CAP)
            and each.cause not in verdict.lifts
            and each.match is Match.RULED_OUT
            and each.assessment.otherwise
            and each.assessment.fix.knob
            and each.assessment.fix.knob != verdict.assessment.fix.knob
        ]

    def _ratios(self, verdicts: Sequence[Verdict]) -> list[Range | None]:
        """Of each figure. The doubts of the constants, the scenarios and the noise are independent."""
        main, *others = self.scenarios
        best, down, up = main.model.spread(self._ratios_of(main, verdicts))
        ratios = [best, *(self._ratios_of(each, verdicts)(each.model.constants) for each in others)]
        moves = np.nan_to_num(np.log(np.array(ratios) / best))
        noise = np.hypot(
            _NOISE + _NOISE_OF_CHANGE * np.abs(np.log(best)), _WAITS_NOISE * (not main.demand.clients)
        )
        if (level := self.observed.level) and level.conversations:  # turns vary by about their own size
            noise = np.hypot(noise, 1 / math.sqrt(level.completed))
        lows = best * np.exp(-np.linalg.norm([down, moves.min(axis=0), noise], axis=0))
        highs = best * np.exp(np.linalg.norm([up, moves.max(axis=0), noise], axis=0))
        ends = zip(lows.tolist(), highs.tolist(), best.tolist(), strict=True)
        return [None if math.isnan(each[2]) else Range(*each) for each in ends]

    def _ratios_of(
        self, scenario: Scenario, verdicts: Sequence[Verdict]
    ) -> Callable[[Constants], list[float]]:
        """With the last of these fixes, over without it. A wait that has no bound has no ratio."""
        before = self.after(scenario, verdicts[:-1]) if verdicts[1:] else None
        after = self.after(scenario, verdicts)

        def ratios(constants: Constants) -> list[float]:
            pairs = zip(scenario.figures(after, constants), scenario.figures(before, constants), strict=True)
            return [new / old if math.isfinite(new + old) else math.nan for new, old in pairs]

        return ratios

    @cached_property
    def _hints(self) -> Hints | None:
        window = self.judgement.window
        return deployments.fitting(deployments.with_settings(window.context.hints, window.settings))

    @cached_property
    def scenarios(self) -> list[Scenario]:
        return scenarios(self.observed, self._hints or Hints())


def _stall_ms(scenario: Scenario, after: Deployment) -> Range:
    """A step with a whole chunk."""
    decodes = predict(after, scenario.demand, scenario.model.constants).life.decodes
    step = step_of(after, scenario.demand, decodes, max(1, after.max_num_tokens - decodes))
    best, down, up = scenario.model.spread(lambda constants: [StepTime(after, constants).ms(step)])
    ms, below, above = float(best[0]), math.hypot(down[0], _STALL_NOISE), math.hypot(up[0], _STALL_NOISE)
    return Range(ms * math.exp(-below), ms * math.exp(above), ms)


def _curve(scenario: Scenario, after: Deployment, ratio: Range, now: float) -> list[PredictedPoint]:
    """From today's batch up to the load. The doubt grows with the gain."""
    top, start = scenario.demand.clients, scenario.observed.batch
    if not (top and start and ratio.best) or scenario.demand.think_s:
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
