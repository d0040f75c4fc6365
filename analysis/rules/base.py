"""What a rule is, and the wording that rules share."""

from dataclasses import dataclass, field
from typing import Protocol

from batchscope.analysis.period import Period
from batchscope.records.finding import Cause, Change, Confidence
from batchscope.records.server_log import Sample


@dataclass(kw_only=True)
class Verdict:
    """A rule's part of a finding. What is ruled out, and what binds next, are added for it."""

    cause: Cause
    confidence: Confidence
    summary: str
    evidence: list[str] = field(default_factory=list)
    knob: str | None = None
    value: int | None = None
    fix: str
    change: Change | None = None
    confirm: str | None = None
    # What it rests on: the samples in which the cause held, or else a place and its description.
    samples: list[Sample] | None = None
    at: str | None = None
    basis: str | None = None


@dataclass(frozen=True, kw_only=True)
class Ceiling:
    """How many requests one limit lets run, by arithmetic. Its verdict is what settings alone can say."""

    requests: int | None  # None for a setting that costs speed at any load
    verdict: Verdict
    binds: bool  # the load is known to be above it, or it is so low that almost any load is
    doubtful: bool = False  # it may not apply to these clients


class AdmissionRule(Protocol):
    """A module that recognises one limit on admission."""

    def claim(self, period: Period, samples: list[Sample]) -> list[Sample]:
        """Those of the `samples`, which no earlier rule took, in which this limit kept requests out."""

    def describe(self, period: Period, samples: list[Sample]) -> Verdict: ...


def from_setting(
    period: Period, name: str, cause: Cause, summary: str, knob: str | None, fix: str, change: Change | None
) -> Verdict:
    origin = period.settings.origins.get(name)
    return Verdict(
        cause=cause,
        confidence=Confidence.POSSIBLE,
        summary=summary,
        knob=knob,
        fix=fix,
        change=change,
        at=origin.place if origin else None,
        basis="from settings alone",
    )


def scheduled_of_active(sample: Sample) -> str:
    verb = "was" if sample.scheduled == 1 else "were"
    if sample.waiting is None:
        return f"{counted(sample.scheduled, 'request')} {verb} scheduled"
    state = "running" if sample.iteration is None else "scheduled"
    return f"{sample.scheduled:,} of {sample.active:,} active requests {verb} {state}"


def direct(period: Period) -> Confidence:
    """For a limit that the samples show directly."""
    return Confidence.CERTAIN if period.is_long else Confidence.LIKELY


def inferred(period: Period) -> Confidence:
    return Confidence.LIKELY if period.is_long else Confidence.POSSIBLE


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def power_of_two_from(value: int) -> int:
    return 1 << (value - 1).bit_length()
