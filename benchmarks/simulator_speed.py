"""How much faster than real time the simulator runs; the figures are in docs/simulator.md.

python -m benchmarks.simulator_speed [TRACE [PROFILE]]

Each time is the median of three runs. The docs' trace is the conversations of Azure's public dataset of 2023.
"""

import sys
import tempfile
import time
from statistics import median
from typing import Any

from batchscope.engine.build import LoadedModel
from batchscope.workflows.tuning.engine_trials import EngineTrials
from batchscope.workflows.tuning.request import settle_tune
from benchmarks.commands import diagnose, print_table

_RUNS = 3
_BUDGET = "8192"
_LOADS: dict[str, dict[str, Any]] = {
    "100 clients, 30,000 x 128/128": {"requests": 30_000},
    "100 clients, 10,000 x 500-1500/100-400": {"requests": 10_000, "isl": "500-1500", "osl": "100-400"},
}


def _time_trial(load: dict[str, Any], profile: str) -> tuple[float, float]:
    """The seconds that were simulated, and those that it took with the figures and the diagnosis."""
    request = settle_tune(None, {"max_num_tokens": _BUDGET}, load, {"profile": profile}, None)
    assert request.engine
    trials = EngineTrials(
        LoadedModel(request.engine, lambda _: None), request.engine, request.load, request.dataset
    )
    start_s = time.perf_counter()
    trial = trials.run(request.trials[0])
    return trial.end_s - trial.start_s, time.perf_counter() - start_s


def _time_command(load: dict[str, Any], profile: str) -> float:
    flags = [f"--{key}={value}" for key, value in load.items()]
    with tempfile.TemporaryDirectory() as out:
        start_s = time.perf_counter()
        diagnose("tune", "--max-num-tokens", _BUDGET, "--profile", profile, "--out", out, *flags)
        return time.perf_counter() - start_s


def main(trace: str = "", profile: str = "h100") -> None:
    rows = []
    for name, load in (_LOADS | ({"The trace": {"dataset": trace}} if trace else {})).items():
        simulated_s, trial_s = map(
            median, zip(*(_time_trial(load, profile) for _ in range(_RUNS)), strict=True)
        )
        command_s = median(_time_command(load, profile) for _ in range(_RUNS))
        taken = [f"{seconds:.1f} ({simulated_s / seconds:.0f}x)" for seconds in (trial_s, command_s)]
        rows.append([name, f"{simulated_s:,.0f}", *taken])
    print_table(["Load", "Simulated s", "A trial, s", "The whole command, s"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
