"""Score the performance model on published curves and recorded ones, or refit its constants.

FOLDER holds published.csv, with these columns: source, model, precision, gpu, tp, isl, osl, concurrency,
output_tokens_per_s, ttft_ms and itl_ms. A row with no concurrency had all its requests sent at once.
"""

import argparse
import csv
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, median

import numpy as np
from scipy.optimize import least_squares

from batchscope.analysis.planning.measured import batch_limit
from batchscope.analysis.planning.sizing import Planner
from batchscope.perf.cards import find_card
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment, usual_kv_precision
from batchscope.perf.fit import Array, MeasuredLoad, PerfModel
from batchscope.perf.models import find_shape, nearest_name
from batchscope.perf.predict import predict
from batchscope.perf.prior import PRIOR, Constants
from batchscope.records.choices import Precision
from benchmarks.commands import print_table
from benchmarks.real_servers.recording import RECORDINGS, Store

FITTED = Constants._fields[: Constants._fields.index("attention_efficiency")]
_FIGURES = {"tpot_ms": 0.08, "output_tokens_per_s": 0.08, "ttft_ms": 0.25}  # with each one's usual error
# Not the shipped values, which have seen the rows that are left out.
_FIRST_GUESS = [0.8, 0.9, 0.9, 0.7, 10_000, 0.3, 10, 0.008, 0.04, 0.02, 0.03, 0.008, 0.55, 1, 0.05]
_OFFLINE_CLIENTS = 4096
_LENGTH_SHARES = {"inferencex": 0.9}  # its lengths are drawn from 80 to 100% of those stated


@dataclass(frozen=True)
class Row:
    curve: tuple[str, ...]
    load: MeasuredLoad

    def ratios(self, constants: Constants) -> list[float]:
        """Predicted over measured, or NaN. TTFT counts only where all the clients have room."""
        forecast = predict(self.load.deployment, self.load.demand, constants)
        load = replace(self.load, ttft_ms=None) if self.is_saturated else self.load
        return [getattr(forecast, name) / (getattr(load, name) or math.nan) for name in _FIGURES]

    def with_limit(self, limit: float | None) -> "Row":
        deployment = (
            replace(self.load.deployment, max_batch_size=limit, kv_tokens=math.inf)
            if limit
            else self.load.deployment
        )
        return replace(self, load=replace(self.load, deployment=deployment))

    @cached_property
    def is_saturated(self) -> bool:
        return predict(self.load.deployment, self.load.demand, PRIOR).queued_share > 0


def published_rows(folder: Path) -> Iterator[Row]:
    for row in csv.DictReader((folder / "published.csv").read_text().splitlines()):
        shape, precision, source = find_shape(row["model"]), Precision(row["precision"]), row["source"]
        deployment = Deployment(
            shape=shape,
            card=find_card(row["gpu"]),
            precision=precision,
            kv_precision=usual_kv_precision(shape, precision),
            tp=int(row["tp"]),
            expert_parallel=source.endswith(("-ep", "-dep")),
            dp_attention=source.endswith("-dep"),
        )
        prompt, output = (
            Tokens.fixed(_LENGTH_SHARES.get(source, 1) * int(row[key])) for key in ("isl", "osl")
        )
        demand = Demand(prompt=prompt, output=output, clients=int(row["concurrency"] or _OFFLINE_CLIENTS))
        figures = (float(row[key] or 0) or None for key in ("output_tokens_per_s", "ttft_ms", "itl_ms"))
        curve = tuple(
            row[key] for key in ("source", "engine", "model", "precision", "gpu", "tp", "isl", "osl")
        )
        yield Row(curve, MeasuredLoad(deployment, demand, *figures))


def recorded_rows() -> Iterator[Row]:
    """Our closed loops of lone requests, less speculation, whose acceptance was not recorded."""
    store = Store(RECORDINGS / "h100")
    for recording in map(store.read, store.names()):
        case, figures, words = recording.case, recording.figures, recording.case.load.split()
        load, flags = dict(zip(words[::2], words[1::2], strict=True)), case.setup.settings
        if load.keys() & {"--rate", "--scenario"} or "--speculative-config" in flags:
            continue
        usual = Deployment(
            shape=find_shape(nearest_name(case.setup.model or "") or ""), card=find_card("h100")
        )
        deployment = replace(
            usual,
            precision=Precision(flags.get("--quantization") or "bf16"),
            reserves=False,
            max_batch_size=int(flags.get("--max-num-seqs") or usual.max_batch_size),
            max_num_tokens=int(flags.get("--max-num-batched-tokens") or usual.max_num_tokens),
            kv_tokens=16 * int(flags.get("--num-gpu-blocks-override") or 0) or None,
            max_graph_tokens=("--enforce-eager" not in flags)
            * int(flags.get("--max-cudagraph-capture-size") or usual.max_graph_tokens),
        )
        prompt, output = (Tokens.fixed(int(load[flag])) for flag in ("--isl", "--osl"))
        demand = Demand(prompt=prompt, output=output, clients=int(load["--concurrency"].split(",")[-1]))
        measured = figures.output_tokens_per_s, figures.mean_ttft_ms, figures.mean_itl_ms
        yield Row((case.name,), MeasuredLoad(deployment, demand, *measured))


def refit(rows: list[Row]) -> Constants:
    """For the least relative error. A constant that the rows say nothing of stays near a first guess."""

    def constants_of(logarithms: Array) -> Constants:
        return PRIOR._replace(**dict(zip(FITTED, np.exp(logarithms).tolist(), strict=True)))

    def misfits(logarithms: Array) -> Array:
        constants = constants_of(logarithms)
        errors = (np.array([row.ratios(constants) for row in rows]) - 1) / list(_FIGURES.values())
        return np.concatenate([np.nan_to_num(errors).ravel(), logarithms - start])

    start = np.log(_FIRST_GUESS)
    return constants_of(least_squares(misfits, start, loss="soft_l1", ftol=1e-4).x)


def _grouped(rows: Iterable[Row], key: Callable[[Row], object]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def _cells(title: str, ratios: list[list[float]]) -> list[str]:
    columns = (
        [abs(ratio - 1) for ratio in column if not math.isnan(ratio)] for column in zip(*ratios, strict=True)
    )
    return [
        title,
        *(f"{fmean(each):.1%} ({median(each):.1%}) of {len(each)}" if each else "" for each in columns),
    ]


_DESIGNS: dict[str, Callable[[Deployment], bool]] = {
    "dense": lambda deployment: not deployment.shape.experts,
    "experts": lambda deployment: bool(deployment.shape.experts),
    "fp8": lambda deployment: deployment.precision is Precision.FP8,
}


def _by_design(title: str, scored: list[tuple[Row, list[float]]]) -> Iterator[list[str]]:
    for design, holds in _DESIGNS.items():
        yield _cells(f"{title}: {design}", [ratios for row, ratios in scored if holds(row.load.deployment)])


def left_out(rows: list[Row], key: Callable[[Row], object]) -> list[tuple[Row, Constants]]:
    """Each row, with constants that were fitted to none of its group."""
    groups = _grouped(rows, key)
    others = ([row for other in groups if other is not group for row in other] for group in groups)
    with ProcessPoolExecutor(2) as pool:
        return [
            (row, fitted)
            for group, fitted in zip(groups, pool.map(refit, others), strict=True)
            for row in group
        ]


def fitted_to(given: list[Row], constants: Constants) -> tuple[PerfModel, float | None]:
    """As `diagnose plan --measured` does."""
    limit = batch_limit([row.load for row in given])
    return PerfModel(constants).fit([row.with_limit(limit).load for row in given]), limit


def given_two(
    blind: list[tuple[Row, Constants]], second: Callable[[list[Row]], Row]
) -> Iterator[tuple[Row, PerfModel]]:
    """The other levels of each curve that has some."""
    constants = {row.curve: fitted for row, fitted in blind}
    for curve in _grouped((row for row, _ in blind), lambda row: row.curve):
        if len(curve) > 2:
            given = [curve[0], second(curve)]
            model, limit = fitted_to(given, constants[curve[0].curve])
            yield from ((row.with_limit(limit), model) for row in curve if row not in given)


def carried(rows: list[Row]) -> Iterator[tuple[Row, PerfModel]]:
    """Each curve's fit, for the other deployments that its source measured with that server."""
    for same in _grouped(rows, lambda row: row.curve[:2]):
        curves = [curve for curve in _grouped(same, lambda row: row.curve) if len(curve) > 2]
        for curve in curves:
            model = fitted_to(curve, PRIOR)[0].carried()
            others = (other for other in curves if other[0].load.deployment != curve[0].load.deployment)
            yield from ((row, model) for other in others for row in other)


def _coverage(title: str, predicted: list[tuple[Row, PerfModel]]) -> list[str]:
    held: dict[str, list[tuple[bool, float]]] = {name: [] for name in _FIGURES}
    for row, model in predicted:
        ranges = Planner(row.load.deployment, row.load.demand, model).ranges(row.load.demand)
        for name, ratio in zip(_FIGURES, row.ratios(model.constants), strict=True):
            if not math.isnan(ratio):
                ends = ranges["itl_ms" if name == "tpot_ms" else name]
                held[name].append((ends.low <= getattr(row.load, name) <= ends.high, ends.high / ends.low))
    columns = (zip(*pairs, strict=True) for pairs in held.values())
    return [title, *(f"{fmean(inside):.0%}; {median(widths):.2f}" for inside, widths in columns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--refit", action="store_true", help="print the constants for perf/prior.py")
    arguments = parser.parse_args()
    rows = [*published_rows(arguments.folder), *recorded_rows()]
    if arguments.refit:
        constants = refit(rows)
        print(*(f"    {name}: float = {getattr(constants, name):.3g}" for name in FITTED), sep="\n")
        return
    by_model = left_out(rows, lambda row: row.load.deployment.shape.name)
    by_card = left_out(rows, lambda row: row.load.deployment.card.name)
    table: list[list[str]] = []
    for title, pairs in (
        ("Fitted to all", [(row, PRIOR) for row in rows]),
        ("Model left out", by_model),
        ("Card left out", by_card),
    ):
        table += _by_design(title, [(row, row.ratios(constants)) for row, constants in pairs])
    own = {
        "Given the lowest and the middle level": list(
            given_two(by_model, lambda curve: curve[len(curve) // 2])
        ),
        "Given the lowest and the highest": list(given_two(by_model, lambda curve: curve[-1])),
    }
    borrowed = {
        "Given another deployment's curve": (others := list(carried(rows))),
        "Those rows without it": [(row, PerfModel()) for row, _ in others],
    }
    for title, each in (own | borrowed).items():
        scored = [(row, row.ratios(model.constants)) for row, model in each]
        table.append(_cells(title, [ratios for _, ratios in scored]))
        if title in own:
            table += _by_design(title, scored)
    print_table(["Mean (median) error", "TPOT", "Throughput", "TTFT"], table)
    ranged = {"Model left out": [(row, PerfModel(constants)) for row, constants in by_model]} | own
    print()
    print_table(
        ["In the range; median high / low", "TPOT", "Throughput", "TTFT"],
        [_coverage(*each) for each in ranged.items()],
    )


if __name__ == "__main__":
    main()
