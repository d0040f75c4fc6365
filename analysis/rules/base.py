"""What a rule is, and the wording that rules share."""

from dataclasses import dataclass, field
from typing import Protocol

from batchscope.analysis.period import Period
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample


@dataclass(kw_only=True)
class Verdict:
    """A rule's part of a finding. Where it was seen, and what is ruled out, are added for it."""

    cause: Cause
    confidence: Confidence
    summary: str
    evidence: list[str] = field(default_factory=list)
    knob: str | None = None
    fix: str
    confirm: str | None = None


class AdmissionRule(Protocol):
    """A module that recognises one limit on admission."""

    def explains(self, period: Period, sample: Sample) -> bool:
        """Whether this limit kept requests out of this step."""

    def describe(self, period: Period, sample: Sample) -> Verdict:
        """`sample` is typical of the steps that it explains."""

    def rule_out(self, period: Period) -> str | None:
        """Why it is not the limit, if the log shows that."""


def scheduled_of_active(sample: Sample) -> str:
    verb = "was" if sample.scheduled == 1 else "were"
    return f"{sample.scheduled:,} of {sample.active:,} active requests {verb} scheduled"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def power_of_two_from(value: int) -> int:
    return 1 << (value - 1).bit_length()
