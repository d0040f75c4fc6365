"""Hold predicted gains against recorded ones: python -m benchmarks.real_servers.gains [FOLDER...]

A finding counts if its cause is right and its change helped. The scoreboard counts wrong advice.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from batchscope.perf.hints import Hints
from batchscope.perf.models import nearest_name
from batchscope.records.finding import Range
from benchmarks.commands import print_table
from benchmarks.real_servers.recording import EVIDENCE, RECORDINGS, Store
from benchmarks.real_servers.score import answers

_CLOSE = 0.15


@dataclass(frozen=True)
class Pair:
    name: str
    evidence: str
    gain: float
    predicted: Range
    latency: float
    predicted_latency: Range | None

    @property
    def error(self) -> float:
        return (self.predicted.best or 0) / self.gain - 1


def pairs(store: Store, gpu: str | None) -> Iterator[Pair]:
    for name in store.names():
        recording = store.read(name)
        model, before = recording.case.setup.model, recording.figures
        hints = Hints.parse(nearest_name(model or ""), gpu) if gpu else None
        for each in () if recording.case.is_healthy else answers(store, name, hints):
            gain, after = each.finding and each.finding.predicted_gain, each.attempt and each.attempt.figures
            if each.is_right and each.helps and each.gain and gain and gain.throughput_ratio and after:
                latency = (after.mean_latency_ms or 0) / (before.mean_latency_ms or 1)
                yield Pair(name, each.evidence, each.gain, gain.throughput_ratio, latency, gain.latency_ratio)


def _row(title: str, found: list[Pair]) -> list[str]:
    def count(checks: Iterator[bool]) -> str:
        return f"{sum(checks)} of {len(found)}"

    widths = [each.predicted.high / each.predicted.low for each in found]
    return [
        title,
        f"{fmean(abs(each.error) for each in found):.0%}",
        count(abs(each.error) <= _CLOSE for each in found),
        count(each.predicted.low <= each.gain <= each.predicted.high for each in found),
        f"{median(widths):.2f} ({max(widths):.2f})",
        count(bool((r := each.predicted_latency) and r.low <= each.latency <= r.high) for each in found),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[RECORDINGS / "h100", RECORDINGS / "cpu"])
    parser.add_argument("--each", action="store_true", help="list the pairs too")
    arguments, rows = parser.parse_args(), []
    for folder in arguments.folders:
        for gpu in ("h100", None) if folder.name == "h100" else (None,):
            found = list(pairs(Store(folder), gpu))
            title = folder.name + ", with --model and --gpu" * bool(gpu)
            for kind in EVIDENCE:
                if some := [each for each in found if each.evidence == kind]:
                    rows.append(_row(f"{title}: {kind}", some))
            for each in found if arguments.each else ():
                print(
                    f"{title}, {each.name}, {each.evidence}: {each.gain:.2f}, predicted {each.predicted}",
                    end="; ",
                )
                print(f"latency {each.latency:.2f}, predicted {each.predicted_latency}")
    header = [
        "From",
        "Mean error",
        "Within 15%",
        "In the range",
        "High / low (widest)",
        "Latency in its range",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
