"""Hold a profile against the real engine that it was measured on; print the tables in docs/simulator.md.

diagnose calibrate --out profile.yaml && python -m benchmarks.simulator_accuracy profile.yaml

Calibration times single steps, so none of these workloads is used for fitting.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from msgspec import structs

from batchscope.analysis.tuning.choice import recommend
from batchscope.engine.build import LoadedModel
from batchscope.records import stored
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from batchscope.records.tune import KNOBS, Outcome, Trial, Tuned
from batchscope.terminal import notify
from batchscope.workflows.tuning.engine_trials import EngineTrials
from batchscope.workflows.tuning.request import settle_tune
from benchmarks.commands import print_table


class Workload(NamedTuple):
    name: str
    load: dict[str, Any]
    engine: dict[str, Any] = {}  # noqa: RUF012 - never changed


def _closed(clients: int, requests: int, isl: str, osl: str) -> dict[str, Any]:
    return {"concurrency": clients, "requests": requests, "isl": isl, "osl": osl}


_EVICTS = {"policy": "max_utilization", "prefix_cache": False}
_ON_A_GPU = [
    Workload("One client", _closed(1, 8, "200", "100")),
    Workload("Chat", _closed(48, 240, "lognormal:400,300", "40-260")),
    Workload("Many clients", _closed(700, 2100, "50-200", "50-150")),
    Workload(
        "Starved pool", _closed(80, 160, "100-300", "30-90"), {"max_kv_tokens": 2560, "tokens_per_block": 64}
    ),
    Workload("Batch cap", _closed(64, 192, "300", "40-120"), {"max_batch_size": 20}),
    Workload("Thrashing", _closed(100, 250, "50-150", "100-400"), {"max_kv_tokens": 14_000, **_EVICTS}),
    Workload("Static batches", _closed(60, 180, "250", "20-200"), {"policy": "static_batch"}),
    Workload("Small chunks", _closed(40, 160, "500-1500", "50-100"), {"max_num_tokens": 200}),
    Workload("Chunked", _closed(50, 150, "1500-3500", "50-150"), {"max_num_tokens": 1500}),
    Workload("Long prompts", _closed(10, 30, "6000-14000", "60")),
    Workload(
        "Unchunked",
        _closed(24, 96, "100:3,9000:1", "80"),
        {"max_num_tokens": 12_000, "chunked_prefill": False},
    ),
    Workload("Shared prefix", _closed(90, 450, "1800", "40-120") | {"prefix_tokens": 1600, "prefixes": 3}),
    Workload("Open loop", {"rate": 35, "requests": 250, "isl": "200-800", "osl": "50-150"}),
    Workload("No overlap", _closed(120, 480, "150", "60-140"), {"overlap": False}),
    Workload("No graphs", _closed(20, 80, "150", "50-110"), {"cuda_graphs": False}),
]
_ON_A_CPU = [
    Workload("One client", _closed(1, 6, "40", "20")),
    Workload("Chat", _closed(10, 30, "20-100", "10-30")),
    Workload("Starved pool", _closed(16, 24, "40", "16"), {"max_kv_tokens": 384}),
    Workload("Thrashing", _closed(12, 24, "20", "20-50"), {"max_kv_tokens": 448, **_EVICTS}),
    Workload("Chunked", _closed(8, 24, "100-200", "12"), {"max_num_tokens": 64}),
    Workload("Long prompts", _closed(3, 9, "500-900", "10")),
]
_SWEEPS = {
    Device.CUDA: (
        _closed(128, 384, "500-1500", "50-150"),
        (128, 256, 512, 1024, 2048, 8192, 65_536, 400_000),
    ),
    Device.CPU: (_closed(16, 32, "40-120", "12"), (8, 32, 128, 1024)),
}


class Pair:
    """The simulator and the real engine, each loaded once."""

    def __init__(self, profile: str, keep: Path | None) -> None:
        self._settings, self._keep = EngineSettings(device=Device.SIM, profile=profile), keep
        simulated = LoadedModel(self._settings, notify)
        known = simulated.profile
        assert known
        self.device = Device.CPU if simulated.is_cpu else Device.CUDA
        real = EngineSettings(device=self.device, model=known.model, dtype=known.dtype, quant=known.quant)
        self._models = ((simulated, self._settings), (LoadedModel(real, notify), real))

    def run(self, workload: Workload) -> list[Trial]:
        """The simulated trial, then the real one."""
        notify(workload.name)
        request, trials = settle_tune(None, {}, workload.load, workload.engine, None), []
        assert request.engine
        for model, base in self._models:
            engine = structs.replace(request.engine, device=base.device, dtype=base.dtype, quant=base.quant)
            settings = Tuned(**{knob: getattr(engine, knob) for knob in KNOBS})
            trials.append(EngineTrials(model, engine, request.load, None).run(settings))
            if self._keep:
                stored.append_line(self._keep, trials[-1])
        return trials


def _figures(trial: Trial) -> list[float]:
    return [trial.output_tokens_per_s, trial.itl_ms.p50 or 0, trial.ttft_ms.p50 or 0]


def print_workloads(pair: Pair) -> None:
    rows, errors = [], []
    for workload in _ON_A_CPU if pair.device is Device.CPU else _ON_A_GPU:
        simulated, real = map(_figures, pair.run(workload))
        errors.append([guess / truth - 1 for guess, truth in zip(simulated, real, strict=True)])
        cells = (f"{truth:,.1f} ({error:+.1%})" for truth, error in zip(real, errors[-1], strict=True))
        rows.append([workload.name, *cells])
    for name, over in (("Mean error", fmean), ("Worst", max)):
        rows.append([name, *(f"{over(map(abs, column)):.1%}" for column in zip(*errors, strict=True))])
    print_table(
        ["Workload", "Real tokens/s (the simulator's error)", "Median ITL ms", "Median TTFT ms"], rows
    )


def print_sweep(pair: Pair) -> None:
    load, budgets = _SWEEPS[pair.device]
    pairs = [pair.run(Workload(f"Budget {budget}", load, {"max_num_tokens": budget})) for budget in budgets]
    rows = [
        [
            f"{budget:,}",
            *(f"{t.output_tokens_per_s:,.1f}" if t.outcome is Outcome.RAN else t.outcome for t in both),
        ]
        for budget, both in zip(budgets, pairs, strict=True)
    ]
    print_table(["max_num_tokens", "Simulated tokens/s", "Real"], rows)
    picked = recommend([simulated for simulated, _ in pairs], None).trial
    real = next(real for simulated, real in pairs if simulated is picked)
    share = real.output_tokens_per_s / max(real.output_tokens_per_s for _, real in pairs)
    print(
        f"The simulator picks {real.settings.max_num_tokens:,}, which really gives {share:.1%} of the best."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile")
    parser.add_argument("--keep", type=Path, help="append every trial to this file")
    arguments = parser.parse_args()
    pair = Pair(arguments.profile, arguments.keep)
    print_workloads(pair)
    print_sweep(pair)


if __name__ == "__main__":
    main()
