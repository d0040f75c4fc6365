"""Score the performance model on published curves and recorded ones, or refit its constants.

FOLDER holds published.csv, with these columns: source, model, precision, gpu, tp, isl, osl, concurrency,
output_tokens_per_s, ttft_ms and itl_ms. A row with no concurrency had all its requests sent at once.
"""

import argparse
import csv
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

import numpy as np
from scipy.optimize import least_squares

from batchscope.perf.cards import find_card
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment, usual_kv_precision
from batchscope.perf.fit import Array, MeasuredLoad
from batchscope.perf.models import find_shape
from batchscope.perf.predict import predict
from batchscope.perf.prior import PRIOR, Constants
from batchscope.records.choices import Precision
from benchmarks.real_servers.recording import RECORDINGS, Store

FITTED = Constants._fields[: Constants._fields.index("attention_efficiency")]
_FIGURES = {"tpot_ms": 0.08, "output_tokens_per_s": 0.08, "ttft_ms": 0.25}  # with each one's usual error
_OFFLINE_CLIENTS = 4096
_LENGTH_SHARES = {"inferencex": 0.9}  # its lengths are drawn from 80 to 100% of those stated
_RECORDED_MODELS = {"llama-8b": "llama-3.1-8b"}


@dataclass(frozen=True)
class Row:
    curve: tuple[str, ...]
    load: MeasuredLoad

    def ratios(self, constants: Constants) -> list[float]:
        """Predicted over measured, or NaN. TTFT counts only where all the clients have room."""
        forecast = predict(self.load.deployment, self.load.demand, constants)
        load = replace(self.load, ttft_ms=None) if self.is_saturated else self.load
        return [getattr(forecast, name) / (getattr(load, name) or math.nan) for name in _FIGURES]

    @property
    def is_saturated(self) -> bool:
        return predict(self.load.deployment, self.load.demand, PRIOR).queued_share > 0


def published_rows(folder: Path) -> Iterator[Row]:
    for row in csv.DictReader((folder / "published.csv").read_text().splitlines()):
        precision, source = Precision(row["precision"]), row["source"]
        deployment = Deployment(
            shape=find_shape(row["model"]),
            card=find_card(row["gpu"]),
            precision=precision,
            kv_precision=usual_kv_precision(precision),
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
    """Our own closed loops of vLLM. Speculation is left out, as its acceptance was not recorded."""
    store = Store(RECORDINGS / "h100")
    for recording in map(store.read, store.names()):
        case, figures, words = recording.case, recording.figures, recording.case.load.split()
        load, flags = dict(zip(words[::2], words[1::2], strict=True)), case.setup.settings
        if "--rate" in load or "--speculative-config" in flags:
            continue
        usual = Deployment(
            shape=find_shape(_RECORDED_MODELS.get(case.setup.model, case.setup.model)), card=find_card("h100")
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


# Not the shipped values, which have seen the rows that are left out.
_FIRST_GUESS = [0.8, 0.9, 0.9, 0.7, 10_000, 0.3, 10, 0.008, 0.04, 0.02, 0.03, 0.008, 0.55, 1, 0.05]


def _grouped(rows: Iterable[Row], key: Callable[[Row], object]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def _cells(title: str, ratios: list[list[float]]) -> list[str]:
    columns = (
        [abs(ratio - 1) for ratio in column if not math.isnan(ratio)] for column in zip(*ratios, strict=True)
    )
    return [title, *(f"{fmean(errors):.1%} ({median(errors):.1%}) of {len(errors)}" for errors in columns)]


def _by_design(title: str, scored: list[tuple[Row, list[float]]]) -> Iterator[list[str]]:
    for design, has_experts in (("dense", False), ("experts", True)):
        kept = [ratios for row, ratios in scored if bool(row.load.deployment.shape.experts) == has_experts]
        yield _cells(f"{title}: {design}", kept)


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


if __name__ == "__main__":
    main()
