"""Measure the engine's speed, and what each technique gives; print the tables in docs/performance.md.

Arguments are passed on to each command, as in: python -m benchmarks.engine_speed --dtype float16
"""

import sys
from typing import Any

from benchmarks.commands import diagnose, print_table, sweep

# Requests, and the tokens of each prompt. Replies have 128.
SHAPES = [(1, 128), (100, 128), (1000, 128), (128, 2048)]
WITHOUT = ["no-overlap", "no-cuda-graphs", "no-fusion", "kv-fraction=0.2"]
MODEL = ["--model", "llama-3.1-8b"]


def bench(requests: int, isl: int, *flags: str) -> Any:
    return diagnose("bench", *MODEL, "--no-prefix-cache", f"--requests={requests}", f"--isl={isl}", *flags)


def rate(run: Any, base: Any = None) -> str:
    against = f" ({run['output_tokens_per_s'] / base['output_tokens_per_s']:.0%})" if base else ""
    return f"{run['output_tokens_per_s']:,.0f}{against}{', simulated' * run['simulated']}"


def main(extra: list[str]) -> None:
    rows, ablations = [], []
    for requests, isl in SHAPES:
        changes = [*(WITHOUT if isl == 128 else []), "quant=fp8"]
        base = bench(requests, isl, *(f"--compare={change}" for change in changes), *extra)
        *lesser, fp8 = base["compared"]
        name = f"{requests:,} x {isl}/128"
        limits = [
            (rate(run), f"{run['share_of_limit']:.0%}, {run['limit']['bound_by']}") for run in (base, fp8)
        ]
        rows.append([name, *limits[0], *limits[1]])
        if lesser:
            ablations.append([name, *(rate(run, base) for run in lesser)])
    print(base["settings"]["device_name"], base["limit"]["ceilings"], fp8["limit"]["ceilings"], end="\n\n")
    print_table(["Requests x in/out", base["settings"]["dtype"], "Of its limit", "fp8", "Of its limit"], rows)
    print_table(["Requests x in/out", *(f"`{change}`" for change in WITHOUT)], ablations)

    shared = bench(128, 2048, "--prefix-tokens=1920", "--compare=prefix-cache", *extra)
    (cached,) = shared["compared"]
    print(f"With 1,920 of 2,048 tokens shared: {rate(shared)}; with the prefix cache: {rate(cached, shared)}")
    direct = bench(500, 128, "--concurrency=100", *extra)
    (served,) = sweep(*MODEL, "--no-prefix-cache", "--concurrency=100", "--requests=500", *extra)["levels"]
    served["output_tokens_per_s"] = served[
        "overall_output_tokens_per_s"
    ]  # with ramp-up and drain, as in bench
    print(f"100 clients in-process: {rate(direct)}; streaming over HTTP: {rate(served, direct)}")


if __name__ == "__main__":
    main(sys.argv[1:])
