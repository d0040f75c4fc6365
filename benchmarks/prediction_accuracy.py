"""Score predicted gains: diagnose a random run of the simulated engine, apply the fix, and run again."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, NamedTuple

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.records.choices import Policy
from batchscope.records.finding import Cause, Finding, Range
from benchmarks.commands import print_table
from benchmarks.diagnosis_accuracy import AGREEING, OWN, TRITON, VLLM, simulate, views

_RUN_S = 120
_PROFILES = ("h100", "h200", "a100")
_VIEWS = (OWN, TRITON, VLLM)


class Outcome(NamedTuple):
    view: str
    predicted: Range | None
    ratio: float
    seed: int
    cause: Cause


def fix_for(finding: Finding) -> dict[str, Any] | None:
    """The advice, as changes to the run."""
    fixes: dict[Cause, dict[str, Any]] = {
        Cause.KV_POOL_EXHAUSTED: {"max_kv_tokens": 0},
        Cause.PREEMPTION_THRASH: {"max_kv_tokens": 0},
        Cause.KV_OVER_RESERVED: {"asks_for_more": False},
        Cause.BATCH_SIZE_CAP: {"max_batch_size": finding.value or 2048},
        Cause.TOKEN_BUDGET_CAP: {"max_num_tokens": finding.value},
        Cause.STATIC_BATCHING: {"policy": Policy.GUARANTEED_NO_EVICT},
    }
    return fixes.get(finding.cause)


def score(seed: int) -> list[Outcome]:
    profile = _PROFILES[seed % len(_PROFILES)]
    before, outcomes = simulate(seed, _RUN_S, profile=profile), []
    after: dict[str, float] = {}
    for view, logs in views(before).items():
        finding = diagnose(Evidence(logs))[0]
        fix, gain = fix_for(finding), finding.predicted_gain
        if view in _VIEWS and fix and gain and finding.cause in AGREEING[before.record]:
            if repr(fix) not in after:
                after[repr(fix)] = simulate(seed, _RUN_S, profile=profile, **fix).tokens_per_s
            ratio = after[repr(fix)] / before.tokens_per_s
            outcomes.append(Outcome(view, gain.throughput_ratio, ratio, seed, finding.cause))
    return outcomes


def _row(view: str, outcomes: list[Outcome]) -> list[str]:
    pairs = [(each.predicted, each.ratio) for each in outcomes if each.predicted]
    below, above = sum(x < gain.low for gain, x in pairs), sum(x > gain.high for gain, x in pairs)
    inside = len(pairs) - below - above
    width = median(gain.high / gain.low for gain, _ in pairs)
    counts = [
        f"{len(pairs)} of {len(outcomes)}",
        f"{inside} ({inside / len(pairs):.0%})",
        str(below),
        str(above),
    ]
    return [view, *counts, f"{width:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=30_000, help="the ranges were tuned on lower seeds")
    parser.add_argument("--jobs", type=int, default=2, help="processes")
    parser.add_argument("--misses", action="store_true", help="list them too")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs) as pool:
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
        outcomes = [outcome for found in pool.map(score, seeds) for outcome in found]
    print("All runs are simulated.\n")
    header = ["The diagnosis sees", "With a range", "Inside it", "Below", "Above", "Median high / low"]
    print_table(header, [_row(view, [each for each in outcomes if each.view == view]) for view in _VIEWS])
    for each in outcomes if arguments.misses else []:
        if each.predicted and not each.predicted.low <= each.ratio <= each.predicted.high:
            print(f"{each.seed} {each.view[:6]} {each.cause}: {each.ratio:.2f}, not {each.predicted}")


if __name__ == "__main__":
    main()
