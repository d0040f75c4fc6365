"""Diagnose each recording from each kind of evidence, and hold the answers against what happened."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from batchscope.errors import InputError
from batchscope.perf.hints import Hints
from batchscope.records.finding import Change, Finding
from batchscope.workflows.analyze import analyze
from benchmarks.real_servers.recording import EVIDENCE, Attempt, Recording, Store, log_of

_REASONS = ("cache_off", "eviction", "routing", "changed")


@dataclass(frozen=True)
class Answer:
    """A check is None where there is nothing to judge."""

    recording: Recording
    evidence: str
    finding: Finding | None  # the first; None if the evidence was refused

    @property
    def is_right(self) -> bool:
        """Of a fleet with one faulty replica, that must be named too."""
        case, finding = self.recording.case, self.finding
        if finding is None or finding.cause not in case.causes:
            return False
        if case.reason and self.evidence == "sweep":
            cache = finding.prefix_cache
            return bool(cache) and max(_REASONS, key=partial(getattr, cache)) == case.reason
        if case.at_fault is None:
            return True
        return (finding.replica or "").endswith(
            (log_of(case.at_fault), f":{self.recording.ports[case.at_fault]}")
        )

    @property
    def attempt(self) -> Attempt | None:
        """The advised change, or one that leads with the same setting. A fleet's advice may be in words."""
        case = self.recording.case
        change = self.finding and (
            self.finding.change or (case.cure if case.replicas and self.is_right else None)
        )
        if not change:
            return None
        alike = (each for each in self.recording.attempts if _leading(each.change) == _leading(change))
        return self.recording.attempt_of(change) or next(alike, None)

    @property
    def starts(self) -> bool | None:
        return None if self.attempt is None else self.attempt.figures is not None

    @property
    def helps(self) -> bool:
        return self.attempt is not None and self.attempt.helps(self.recording.figures)

    @property
    def gain(self) -> float | None:
        if not (self.attempt and self.attempt.figures):
            return None
        return self.attempt.figures.output_tokens_per_s / self.recording.figures.output_tokens_per_s

    @property
    def range(self) -> tuple[float, float] | None:
        prediction = self.finding.predicted_gain if self.finding else None
        ratio = prediction.throughput_ratio if prediction else None
        return (ratio.low, ratio.high) if ratio else None

    @property
    def is_in_range(self) -> bool | None:
        return self.range[0] <= self.gain <= self.range[1] if self.range and self.gain else None

    def __str__(self) -> str:
        said = (
            " on ".join(filter(None, [self.finding.cause, self.finding.replica]))
            if self.finding
            else "refused"
        )
        parts = [said if self.is_right else f"{said}, not {self.recording.case.causes[0]}"]
        if self.finding and (change := self.finding.change):
            words = [f"{name} {value or ''}".strip() for name, value in change.set.items()]
            parts.append(" ".join([*words, *(f"no {name}" for name in change.remove)]))
        if self.attempt:
            parts.append(f"{self.gain:.2f} times" if self.gain else "did not start")
        if self.range:
            parts.append("predicted {:.2f} to {:.2f}".format(*self.range))
        if self.finding and self.finding.prefix_cache:
            parts.append(self.finding.prefix_cache.summary)
        return f"{self.recording.case.name}, {self.evidence}: {'; '.join(parts)}"


def _leading(change: Change) -> list[str]:
    return [*change.set, *change.remove][:1]


def answers(store: Store, name: str, hints: Hints | None = None) -> Iterator[Answer]:
    recording = store.read(name)
    with store.evidence(name) as kinds:
        for kind, paths in kinds.items():
            try:
                finding = analyze(paths, hints=hints).findings[0]
            except InputError:
                finding = None
            yield Answer(recording, kind, finding)


def _tally(checks: list[bool | None]) -> str:
    return f"{checks.count(True)} of {len(checks) - checks.count(None)}"


def _median_width(faults: list[Answer]) -> str:
    widths = [each.range[1] / each.range[0] for each in faults if each.range and each.gain and each.range[0]]
    return f"{statistics.median(widths):.1f} times" if widths else "none"


_FAULT_ROWS: dict[str, Callable[[list[Answer]], str]] = {
    "Faults whose cause is right": lambda faults: _tally([each.is_right for each in faults]),
    "Faults that the first fix helps": lambda faults: _tally([each.helps for each in faults]),
    "Fixes with which the server starts": lambda faults: _tally([each.starts for each in faults]),
    "Ranges that hold the true gain": lambda faults: _tally([each.is_in_range for each in faults]),
    "Median range, top over bottom": _median_width,
}


def scoreboard(given: list[Answer]) -> Iterator[list[str]]:
    """Rows with a column for each kind of evidence."""
    kinds = [[each for each in given if each.evidence == kind] for kind in EVIDENCE]
    for title, cell in _FAULT_ROWS.items():
        yield [title, *(cell([x for x in kind if not x.recording.case.is_healthy]) for kind in kinds)]
    yield [
        "Healthy set-ups called healthy",
        *(_tally([x.is_right for x in kind if x.recording.case.is_healthy]) for kind in kinds),
    ]
