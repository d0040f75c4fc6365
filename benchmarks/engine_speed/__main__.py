"""Measure the engine beside vLLM, and what each technique gives: python -m benchmarks.engine_speed

It needs a GPU of 80 GB, and prints the tables in docs/performance.md.
"""

import argparse
import random
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

from msgspec import structs

from batchscope.engine.build import LoadedModel, release_device_memory
from batchscope.engine.kernels import attention_work
from batchscope.engine.models.checkpoint import LARGE_MODEL, PRESETS
from batchscope.engine.peak_rates import measure_peak_rates
from batchscope.errors import InputError
from batchscope.perf.limit import limit_of
from batchscope.records.choices import Device, Dtype, Quant
from batchscope.records.settings import EngineSettings
from batchscope.terminal import notify
from batchscope.workflows.bench import deployment_of
from benchmarks.commands import print_table, sweep
from benchmarks.engine_speed.ours import experts_of_a_step, tokens_per_s
from benchmarks.engine_speed.rival import run_vllm

OSL = 128
ROUNDS = 2  # beside vLLM. The better counts, since the first may compile


class Shape(NamedTuple):
    requests: int
    isl: int = 128
    shared_tokens: int = 0

    def __str__(self) -> str:
        return f"{self.requests:,} x {self.isl}/{OSL}"

    @property
    def prompts(self) -> list[list[int]]:
        rng, ids = random.Random(0), range(1000, 100_000)
        shared = rng.choices(ids, k=self.shared_tokens)
        return [shared + rng.choices(ids, k=self.isl - len(shared)) for _ in range(self.requests)]


class Lineup(NamedTuple):
    model: str
    quant: Quant
    shapes: tuple[Shape, ...]

    @property
    def settings(self) -> EngineSettings:
        return EngineSettings(device=Device.CUDA, model=self.model, quant=self.quant, prefix_cache=False)


_SHORT = Shape(1), Shape(100), Shape(1000)
LINEUPS = {
    "bf16": Lineup(LARGE_MODEL, Quant.NONE, (*_SHORT, Shape(128, 2048), Shape(16, 16_000))),
    "fp8": Lineup(LARGE_MODEL, Quant.FP8, _SHORT),
    "experts": Lineup("qwen3-30b-a3b", Quant.NONE, _SHORT[:2]),
    "experts-fp8": Lineup("qwen3-30b-a3b", Quant.FP8, _SHORT[:2]),
}
WITHOUT: dict[str, dict[str, Any]] = {
    "no-overlap": {"overlap": False},
    "no-cuda-graphs": {"cuda_graphs": False},
    "no-fusion": {"fusion": False},
    "kv-fraction=0.2": {"kv_fraction": 0.2},
}


def rates(
    settings: EngineSettings, shapes: tuple[Shape, ...], clients: int = 0, rounds: int = 1
) -> list[float]:
    release_device_memory(Device.CUDA)
    core = LoadedModel(settings, notify).build(settings)
    return [max(tokens_per_s(core, shape.prompts, OSL, clients) for _ in range(rounds)) for shape in shapes]


def beside_vllm(lineup: Lineup, python: str | None) -> Iterator[list[str]]:
    (model, quant, shapes), settings = lineup, lineup.settings
    ours = rates(settings, shapes, rounds=ROUNDS)
    release_device_memory(Device.CUDA)
    ceilings = measure_peak_rates(Device.CUDA, Dtype.BFLOAT16, quant)
    notify(f"{model}: {ceilings}; ours {[round(rate) for rate in ours]}")
    release_device_memory(Device.CUDA)
    batches = [shape.prompts for shape in shapes for _ in range(ROUNDS)]
    theirs = run_vllm(python, model, quant, batches, OSL) if python else []
    deployment = deployment_of(PRESETS[model].shape(model), Dtype.BFLOAT16, quant)
    for number, (shape, rate) in enumerate(zip(shapes, ours, strict=True)):
        limit = limit_of(deployment, ceilings, [(shape.isl, OSL)] * shape.requests, shape.requests, 0)
        other = max((each["tokens_per_s"] for each in theirs[number * ROUNDS :][:ROUNDS]), default=None)
        yield [
            f"`{model}`" + ", fp8" * (quant is Quant.FP8),
            str(shape),
            f"{rate:,.0f}",
            *((f"{other:,.0f}", f"{rate / other:.2f}") if other else ("", "")),
            f"{rate / limit.output_tokens_per_s:.0%}, {limit.bound_by}",
        ]


def print_routing(python: str | None) -> None:
    """Apart from the timed runs, since counting takes time."""
    (model, quant, shapes), settings = LINEUPS["experts"], LINEUPS["experts"].settings
    release_device_memory(Device.CUDA)
    ours = experts_of_a_step(LoadedModel(settings, notify), settings, shapes[-1].prompts, OSL)
    print(f"Experts that a step of {shapes[-1]} reads in a layer: ours {ours:.1f}", flush=True)
    release_device_memory(Device.CUDA)
    if python:
        counting = {"enforce_eager": True, "enable_return_routed_experts": True}
        print(
            f"vLLM {run_vllm(python, model, quant, [shapes[-1].prompts], OSL, **counting)[0]['experts']:.1f}"
        )


def with_and_without_cascade(settings: EngineSettings) -> tuple[float, float]:
    release_device_memory(Device.CUDA)
    core, prompts = LoadedModel(settings, notify).build(settings), Shape(128, 2048, 1920).prompts
    cascaded = tokens_per_s(core, prompts, OSL)
    with patch.object(attention_work, "find_runs", return_value=None):
        return cascaded, tokens_per_s(core, prompts, OSL)


def print_techniques() -> None:
    settings = LINEUPS["bf16"].settings
    base = rates(settings, _SHORT)
    columns = [rates(structs.replace(settings, **change), _SHORT) for change in WITHOUT.values()]
    rows = (
        [str(shape), *(f"{rate:,.0f} ({rate / whole:.0%})" for rate in lesser)]
        for shape, whole, *lesser in zip(_SHORT, base, *columns, strict=True)
    )
    print_table(["Requests x in/out", *(f"`{change}`" for change in WITHOUT)], rows)
    cached, apart = with_and_without_cascade(structs.replace(settings, prefix_cache=True))
    print(f"With 1,920 of 2,048 tokens shared: {cached:,.0f}; without cascade attention: {apart:,.0f}")
    (direct,) = rates(settings, (Shape(500),), clients=100)
    release_device_memory(Device.CUDA)
    flags = "--model", LARGE_MODEL, "--no-prefix-cache", "--concurrency=100", "--requests=500"
    served = sweep(*flags)["levels"][0]["overall_output_tokens_per_s"]  # with ramp-up and drain, as above
    print(
        f"100 clients in-process: {direct:,.0f}; streaming over HTTP: {served:,.0f} ({served / direct:.0%})"
    )


def main() -> None:
    parts = [*LINEUPS, "routing", "techniques"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--vllm-python", metavar="PROGRAM", help="a Python that has vLLM; else it is left out"
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    python, lineups = arguments.vllm_python, [LINEUPS[name] for name in arguments.only if name in LINEUPS]
    if lineups:
        rows = [row for lineup in lineups for row in beside_vllm(lineup, python)]
        print_table(["Model", "Requests x in/out", "Ours", "vLLM", "Ratio", "Ours, of its limit"], rows)
    if "routing" in arguments.only:
        print_routing(python)
    if "techniques" in arguments.only:
        print_techniques()


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(error) from error
