"""Settle what the causes say of one window: which faults hold, and how sure that is."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from batchscope.analysis.causes import CAUSES
from batchscope.analysis.causes.base import (
    FULL_DEVICE,
    NOTABLE,
    Assessment,
    Branch,
    Capacity,
    CauseDefinition,
    Match,
    Missing,
    RuledOut,
    TimeLost,
)
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.analysis.servers import changes
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_settings import Precedence

_SURENESS = (Confidence.POSSIBLE, Confidence.LIKELY, Confidence.CERTAIN)


@dataclass(frozen=True, eq=False)
class Verdict:
    cause: Cause
    branch: Branch
    assessment: Assessment
    window: Window  # the source that showed it

    @property
    def match(self) -> Match:
        effect = self.assessment.effect
        if isinstance(effect, Capacity):
            return effect.match
        return {TimeLost: Match.SHOWN, Missing: Match.OPEN, RuledOut: Match.RULED_OUT}[type(effect)]

    @property
    def requests(self) -> float | None:
        return effect.requests if isinstance(effect := self.assessment.effect, Capacity) else None

    @property
    def share(self) -> float | None:
        """Of the time, that it costs. A limit costs that for which the others wait."""
        effect, demand = self.assessment.effect, self.window.demand
        if isinstance(effect, TimeLost):
            return effect.share
        return max(0.0, 1 - self.requests / demand) if self.requests and demand else None

    @property
    def lifts(self) -> tuple[Cause, ...]:
        return self.cause, *self.assessment.fix.also_lifts

    @property
    def is_limit(self) -> bool:
        return isinstance(self.assessment.effect, Capacity)

    def at_most(self, confidence: Confidence) -> "Verdict":
        least = min(confidence, self.assessment.confidence, key=_SURENESS.index)
        return replace(self, assessment=replace(self.assessment, confidence=least))


@dataclass(frozen=True)
class Judgement:
    window: Window

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """What each cause says, where it says anything."""
        is_invalid = self.window.level and not self.window.level.valid  # it says nothing of the server
        asked = [each for each in CAUSES if each.cause is Cause.CLIENT_LIMITED or not is_invalid]
        return [verdict for each in asked if (verdict := _ask(each, self.window))]

    @cached_property
    def candidates(self) -> list[Verdict]:
        """The limits on the batch that the evidence leaves open."""
        return [
            x
            for x in self.verdicts
            if x.branch is Branch.UNDERFILLED and x.match in (Match.OPEN, Match.INFERRED)
        ]

    @cached_property
    def limits(self) -> list[Verdict]:
        """Those that bind, the lowest first. Only one is ever inferred, or left when all others are out."""
        every = [x for x in self.verdicts if x.is_limit]
        if shown := [x for x in every if x.match is Match.SHOWN]:
            return sorted(map(_as_sure_as_seen, shown), key=lambda x: x.requests or 0)
        inferred = [x for x in every if x.match is Match.INFERRED]
        is_alone = len(self.candidates) == 1 and bool(self.window.held)
        if not inferred:
            return [x.at_most(Confidence.POSSIBLE) for x in self.candidates if is_alone and x.is_limit]
        lowest = _as_sure_as_seen(min(inferred, key=lambda x: x.requests or 0))
        return [lowest.at_most(Confidence.LIKELY if is_alone else Confidence.POSSIBLE)]

    @cached_property
    def full_device(self) -> Verdict | None:
        found = next((x for x in self.verdicts if x.branch is Branch.DEVICE), None)
        return found and _as_sure_as_seen(found)

    @cached_property
    def futile(self) -> list[Verdict]:
        """Lifting a limit merges steps, which saves no more than their fixed time."""
        fixed = 1 - (self.full_device.share or 0) if self.full_device else 1

        def is_futile(limit: Verdict) -> bool:
            if limit.match is not Match.SHOWN:
                return fixed < FULL_DEVICE
            # A line or two may have caught a burst of prompts, which says little of the usual step.
            is_usual = len(limit.window.samples) > 2 or limit.window.is_from_clients
            return fixed < NOTABLE and (is_usual or limit.cause is Cause.TOKEN_BUDGET_CAP)

        lifted = (x for x in self.limits if x.branch is Branch.UNDERFILLED and x.assessment.fix.lifts_batch)
        return list(filter(is_futile, lifted))

    @cached_property
    def faults(self) -> list[Verdict]:
        """In the order of what each costs, before any fix is priced."""
        losses = [
            _as_sure_as_seen(x)
            for x in self.verdicts
            if x.match is Match.SHOWN and not x.is_limit and x.branch is not Branch.DEVICE
        ]
        if stalled := [x for x in losses if x.branch is Branch.STALLED]:
            return stalled
        limits = [x for x in self.limits if x not in self.futile]
        if self.window.beside and any(
            x.branch is Branch.FLEET for x in losses
        ):  # an even share may meet none
            limits = [x for x in limits if (x.requests or 0) < NEAR * self.window.beside.active.mean()]
        # Prompts that are seen to stall the batch also fill its steps, and hold it below its limits.
        if any(x.assessment.fix.bounds_pauses and not x.assessment.is_suspected for x in losses):
            limits = [x for x in limits if x.match is Match.SHOWN and x.cause is not Cause.TOKEN_BUDGET_CAP]
        if any(x.branch is Branch.UNDERFILLED for x in limits):  # prompts that wait for room come in bursts
            losses = [x for x in losses if not x.assessment.fix.bounds_pauses]
        faults = _not_lifted(sorted([*limits, *losses], key=lambda x: (standing(x), _place(x))))
        faults[:1] = map(self._with_batch_limit, faults[:1])
        return _not_lifted(faults)

    def _with_batch_limit(self, fault: Verdict) -> Verdict:
        """One that was set below the load would take most of another limit's gain, so it is lifted too."""
        window, fix = self.window, fault.assessment.fix
        cap = next((x for x in self.verdicts if x.cause is Cause.BATCH_SIZE_CAP), None)
        is_set = window.settings.precedence("max_batch_size") in (Precedence.ASKED, Precedence.LOGGED)
        if not (cap and is_set and fix.lifts_batch and fault.cause is not cap.cause):
            return fault
        other = cap.assessment.fix
        is_next = (cap.requests or math.inf) < NEAR * (window.demand or 0)
        if not (is_next and fix.change and other.change and fix.change.where == other.change.where):
            return fault
        both = replace(
            fix.then(other.deployment),
            advice=f"{fix.advice}. The batch limit would bind next, so also {other.advice}",
            change=changes.joined(fix.change, other.change),
            also_lifts=(*fix.also_lifts, cap.cause),
        )
        return replace(fault, assessment=replace(fault.assessment, fix=both))


def _not_lifted(faults: list[Verdict]) -> list[Verdict]:
    """By the fix of another."""
    lifted = {cause for each in faults for cause in each.assessment.fix.also_lifts}
    return [each for each in faults if each.cause not in lifted]


def _place(verdict: Verdict) -> int:
    """In the list of causes. The limits share one, and so stay in the order of their size."""
    if verdict.is_limit:
        return next(at for at, each in enumerate(CAUSES) if each.branch is Branch.UNDERFILLED)
    return next(at for at, each in enumerate(CAUSES) if each.cause is verdict.cause)


def standing(verdict: Verdict) -> int:
    """What no gain outranks: imbalance causes its replicas' limits, and a suspicion is only that."""
    if verdict.branch is Branch.FLEET or verdict.share == 1:
        return 0
    is_seen = verdict.window.samples or verdict.window.demand or verdict.assessment.basis
    if verdict.is_limit and not is_seen:
        return 3
    return 2 if verdict.assessment.is_suspected else 1


def _ask(cause: CauseDefinition, window: Window) -> Verdict | None:
    """The other source speaks where this one cannot tell, and of a loss that only it shows."""
    assessment = cause.assess(window)
    own = Verdict(cause.cause, cause.branch, assessment, window) if assessment else None
    if window.other is None or (own and own.match is Match.SHOWN and not own.assessment.is_suspected):
        return own
    other = _ask(cause, window.other)
    if other is None or cause.branch is Branch.DEVICE:
        return own
    if cause.branch is Branch.UNDERFILLED:
        is_undecided = own is None or own.match is Match.OPEN
        is_alike = bool(window.held) == bool(window.other.held) and other.match is not Match.OPEN
        return other if (is_undecided and is_alike) or other.assessment.basis else own
    has_own_signal = cause.branch is not Branch.UPSTREAM or other.assessment.basis or not window.samples
    if other.match is Match.SHOWN and has_own_signal:
        return other
    return own or (other if other.match is Match.RULED_OUT else None)


def _as_sure_as_seen(verdict: Verdict) -> Verdict:
    window, assessment = verdict.window, verdict.assessment
    if assessment.basis:
        return verdict
    if not window.samples:
        is_borne_out = (
            verdict.match is Match.SHOWN and verdict.is_limit and window.curve and window.curve.flat
        )
        return verdict.at_most(
            Confidence.POSSIBLE if verdict.is_limit and not is_borne_out else Confidence.LIKELY
        )
    if verdict.branch is Branch.UNDERFILLED and not window.held and not window.clients:
        return verdict.at_most(Confidence.POSSIBLE)
    return verdict.at_most(Confidence.CERTAIN if window.is_long else Confidence.LIKELY)
