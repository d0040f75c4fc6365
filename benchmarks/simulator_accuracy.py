"""Hold a profile against the real engine that it was measured on. The figures are in docs/simulator.md.

diagnose calibrate --out profile.yaml && python -m benchmarks.simulator_accuracy profile.yaml

Calibration times single steps, so none of these workloads is used for fitting. The step-time model's form was
chosen with them in view, so `--random N` draws workloads that nobody chose.
A median jumps where it lies between two kinds of step.
"""

import argparse
import itertools
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from batchscope.analysis.tuning.choice import recommend
from batchscope.engine.build import LoadedModel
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
    Workload("Two clients", _closed(2, 12, "600", "40-140")),
    Workload("Chat", _closed(72, 288, "lognormal:300,250", "30-200")),
    Workload("Many clients", _closed(450, 1125, "80-240", "40-120")),
    Workload("Starved pool", _closed(50, 125, "200-500", "40-100"), {"max_kv_tokens": 6000}),
    Workload("Batch cap", _closed(100, 250, "100-400", "50-110"), {"max_batch_size": 36}),
    Workload("Thrashing", _closed(70, 175, "100-300", "80-280"), {"max_kv_tokens": 15_000, **_EVICTS}),
    Workload("Static batches", _closed(90, 270, "180", "20-140"), {"policy": "static_batch"}),
    Workload("Small chunks", _closed(30, 105, "400-1800", "40-100"), {"max_num_tokens": 384}),
    Workload("Chunked", _closed(28, 70, "1800-3800", "50-110"), {"max_num_tokens": 1800}),
    Workload("Long prompts", _closed(5, 13, "9000-20000", "50")),
    Workload(
        "Unchunked",
        _closed(30, 90, "300:4,7000:1", "40-100"),
        {"max_num_tokens": 10_000, "chunked_prefill": False},
    ),
    Workload("Shared prefix", _closed(60, 210, "2400", "60-120") | {"prefix_tokens": 2200, "prefixes": 1}),
    Workload(
        "Eight prefixes", _closed(110, 330, "1100-1400", "50-110") | {"prefix_tokens": 1000, "prefixes": 8}
    ),
    Workload("Open loop", {"rate": 55, "requests": 275, "isl": "100-600", "osl": "40-120"}),
    Workload("No overlap", _closed(56, 224, "100-400", "50-130"), {"overlap": False}),
    Workload("No graphs", _closed(44, 154, "220", "40-100"), {"cuda_graphs": False}),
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
    # The pool is small, as beside a larger model, so that what a budget takes from it shows.
    Device.CUDA: (
        Workload("", _closed(48, 108, "500-1500", "80-200"), {"kv_fraction": 0.06}),
        (96, 256, 1024, 4096, 32_768, 262_144),
    ),
    Device.CPU: (Workload("", _closed(16, 32, "40-120", "12")), (8, 32, 128, 1024)),
}


class Measured(NamedTuple):
    workload: Workload
    tokens_per_s: float  # 0 where it did not run
    itl_p50_ms: float
    ttft_p50_ms: float

    @classmethod
    def of(cls, workload: Workload, trial: Trial) -> "Measured":
        return cls(workload, trial.output_tokens_per_s, trial.itl_ms.p50 or 0, trial.ttft_ms.p50 or 0)


def read_kept(path: Path) -> list[Measured]:
    return msgspec.json.Decoder(Measured).decode_lines(path.read_bytes())


class Simulator:
    def __init__(self, profile: str) -> None:
        self._settings = EngineSettings(device=Device.SIM, profile=profile)
        self.model = LoadedModel(self._settings, notify)

    def run(self, workload: Workload) -> Trial:
        return _trial(workload, self.model, self._settings)

    def errors(self, real: Measured) -> list[float]:
        guess = Measured.of(real.workload, self.run(real.workload))
        return [each / truth - 1 for each, truth in zip(guess[1:], real[1:], strict=True)]


class RealEngine:
    """What the simulator stands for."""

    def __init__(self, simulator: Simulator, keep: Path | None) -> None:
        known, self._keep = simulator.model.simulated, keep
        assert known
        self.device = Device.CPU if known.is_cpu else Device.CUDA
        self._settings = EngineSettings(
            device=self.device, model=known.model, dtype=known.dtype, quant=known.quant
        )
        self._model = LoadedModel(self._settings, notify)

    def run(self, workload: Workload) -> Measured:
        notify(workload.name)
        measured = Measured.of(workload, _trial(workload, self._model, self._settings))
        if self._keep and measured.tokens_per_s:
            with self._keep.open("ab") as file:
                file.write(msgspec.json.encode(measured) + b"\n")
        return measured


def _trial(workload: Workload, model: LoadedModel, base: EngineSettings) -> Trial:
    request = settle_tune(None, {}, workload.load, workload.engine, None)
    assert request.engine
    engine = structs.replace(request.engine, device=base.device, dtype=base.dtype, quant=base.quant)
    settings = Tuned(**{knob: getattr(engine, knob) for knob in KNOBS})
    return EngineTrials(model, engine, request.load, None).run(settings)


def _draw(rng: random.Random) -> Workload:
    def spread(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    clients, isl, osl = spread(1, 600), spread(32, 8000), spread(16, 400)
    engine: dict[str, Any] = {"max_num_tokens": spread(256, 16_384)}
    pool = {"max_kv_tokens": round(max(2, clients * rng.uniform(0.2, 0.7)) * (isl + osl))}
    cap = {"max_batch_size": math.ceil(clients * rng.uniform(0.2, 0.7))}
    engine |= rng.choice([{}, {}, {}, pool, pool | _EVICTS, cap])
    lengths = [f"{mean // 2}-{mean * 3 // 2}" for mean in (isl, osl)]
    name = " ".join([f"{clients} x {isl}/{osl}", *(f"{key}={value}" for key, value in engine.items())])
    return Workload(name, _closed(clients, max(12, clients * 3), *lengths), engine)


def drawn(simulator: Simulator, seed: int) -> Iterator[Workload]:
    """Only those that take about as long as the chosen ones."""
    rng = random.Random(seed)
    while True:
        trial = simulator.run(workload := _draw(rng))
        if trial.outcome is Outcome.RAN and 3 <= trial.end_s - trial.start_s <= 8:
            yield workload


def print_workloads(simulator: Simulator, measured: Iterable[Measured]) -> None:
    rows, errors = [], []
    for real in measured:
        errors.append(simulator.errors(real))
        cells = (f"{truth:,.1f} ({error:+.1%})" for truth, error in zip(real[1:], errors[-1], strict=True))
        rows.append([real.workload.name, *cells])
    for name, over in (("Mean error", fmean), ("Worst", max)):
        rows.append([name, *(f"{over(map(abs, column)):.1%}" for column in zip(*errors, strict=True))])
    print_table(
        ["Workload", "Real tokens/s (the simulator's error)", "Median ITL ms", "Median TTFT ms"], rows
    )


def print_sweep(simulator: Simulator, real: RealEngine) -> None:
    (_, load, engine), budgets = _SWEEPS[real.device]
    workloads = [Workload(f"Budget {n}", load, engine | {"max_num_tokens": n}) for n in budgets]
    trials = [simulator.run(workload) for workload in workloads]
    rates = [real.run(workload).tokens_per_s for workload in workloads]
    rows = (
        [f"{budget:,}", f"{trial.output_tokens_per_s:,.1f}", f"{rate:,.1f}"]
        for budget, trial, rate in zip(budgets, trials, rates, strict=True)
    )
    print_table(["max_num_tokens", "Simulated tokens/s", "Real"], rows)
    best = recommend(trials, None).trial
    assert best
    picked = trials.index(best)
    share = rates[picked] / max(rates)
    print(f"The simulator picks {budgets[picked]:,}, which really gives {share:.1%} of the best.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile")
    parser.add_argument("--keep", type=Path, help="append the real engine's figures to this file")
    parser.add_argument("--kept", type=Path, help="take them from such a file, which needs no device")
    parser.add_argument("--random", type=int, metavar="N", help="run N drawn workloads instead, on a GPU")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    simulator = Simulator(arguments.profile)
    if arguments.kept:
        print_workloads(simulator, read_kept(arguments.kept))
        return
    real = RealEngine(simulator, arguments.keep)
    if arguments.random:
        workloads = itertools.islice(drawn(simulator, arguments.seed), arguments.random)
        print_workloads(simulator, map(real.run, workloads))
    else:
        print_workloads(simulator, map(real.run, _ON_A_CPU if real.device is Device.CPU else _ON_A_GPU))
        print_sweep(simulator, real)


if __name__ == "__main__":
    main()
