"""Time tilings of the experts' matmuls at Qwen3-30B-A3B's shape: python -m benchmarks.expert_tilings

It needs a GPU. Rows choose their experts evenly. engine/kernels/expert_matmul.py keeps the quickest.
"""

import argparse
import contextlib
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from unittest.mock import patch

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench_cudagraph

from batchscope.engine.kernels import expert_matmul
from batchscope.engine.kernels.expert_matmul import Tiling
from batchscope.engine.kernels.norm import quantize_rows
from batchscope.engine.kernels.routing import choose_experts
from batchscope.engine.kernels.rows import Rows
from batchscope.engine.models.checkpoint import PRESETS
from batchscope.engine.models.fp8 import FP8
from batchscope.engine.models.kernels import Linear
from benchmarks.commands import print_table

_CONFIG = PRESETS["qwen3-30b-a3b"]
_TILE_ROWS = {2: (16,), 8: (16,), 100: (16, 32), 400: (32, 64), 1024: (64, 128), 8192: (128,)}  # by a step's
_DRAWS = 6  # of routes, so that the weights are not in the cache
_COMPILERS = 10
_SHOWN = 3


def candidates(tile_rows: int) -> Iterator[Tiling]:
    outputs, input_bytes = ((32, 64, 128), (256, 512)) if tile_rows <= 32 else ((128, 256), (128, 256))
    for columns, step_bytes, stages in itertools.product(outputs, input_bytes, (3, 4)):
        yield Tiling(tile_rows, columns, step_bytes, stages, 8 if tile_rows * columns > 8192 else 4)


def matmuls(num_rows: int, is_gated: bool, is_fp8: bool) -> Callable[[Tiling], None]:
    routing, hidden, width = _CONFIG.routing, _CONFIG.hidden_size, _CONFIG.mlp_size
    assert routing
    draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    pairs, weight = (
        num_rows * routing.active,
        draw(routing.experts, *((2 * width, hidden) if is_gated else (hidden, width))),
    )
    x, out = (
        (draw(num_rows, hidden), draw(pairs, width))
        if is_gated
        else (draw(pairs, width), draw(pairs, hidden))
    )
    scales = torch.ones(routing.experts, 1, 1, device="cuda")
    rows, linear = (
        (quantize_rows(x), Linear(weight.to(FP8), None, scales))
        if is_fp8
        else (Rows(x), Linear(weight, None))
    )
    draws = [choose_experts(draw(num_rows, routing.experts), routing, None) for _ in range(_DRAWS)]
    torch.cuda.synchronize()  # Triton times on a stream of its own, which would not wait for the routes

    def run(tiling: Tiling) -> None:
        with patch.object(expert_matmul, "TILINGS", {pairs: (tiling, tiling)}):
            for routes in draws:
                expert_matmul.multiply(rows, linear, routes, out, is_gated=is_gated)

    return run


def compile_some(is_fp8: bool, part: int) -> None:
    every = sorted({x for heights in _TILE_ROWS.values() for height in heights for x in candidates(height)})
    for is_gated in (True, False):
        run = matmuls(1, is_gated, is_fp8)
        for tiling in every[part::_COMPILERS]:
            with contextlib.suppress(OutOfResources):
                run(tiling)


def row(num_rows: int, is_gated: bool, is_fp8: bool) -> list[str]:
    run, timed = matmuls(num_rows, is_gated, is_fp8), []
    for tiling in (x for height in _TILE_ROWS[num_rows] for x in candidates(height)):
        with contextlib.suppress(OutOfResources):
            timed.append(
                (1e3 * do_bench_cudagraph(partial(run, tiling), 2, return_mode="median") / _DRAWS, tiling)
            )
    best = (f"{us:.1f} µs {tuple(tiling)}" for us, tiling in sorted(timed)[:_SHOWN])
    return [f"{num_rows:,}", "gated" if is_gated else "down", "; ".join(best)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp8", action="store_true")
    is_fp8 = parser.parse_args().fp8
    with multiprocessing.get_context("spawn").Pool(_COMPILERS) as pool:
        pool.map(partial(compile_some, is_fp8), range(_COMPILERS))
    rows = (row(count, is_gated, is_fp8) for count in _TILE_ROWS for is_gated in (True, False))
    print_table(["Rows", "Projection", "The quickest"], rows)


if __name__ == "__main__":
    main()
