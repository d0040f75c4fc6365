"""The load flags as a demand on the performance model."""

import random
from pathlib import Path
from statistics import fmean

from batchscope.errors import InputError
from batchscope.loadgen.workloads.datasets import read_dataset
from batchscope.loadgen.workloads.lengths import Lengths
from batchscope.loadgen.workloads.rows import CHARACTERS_PER_TOKEN, Dataset, Row
from batchscope.loadgen.workloads.sizes import Size, mean_pause_s, sizes_of
from batchscope.loadgen.workloads.workload import MOST_TURNS
from batchscope.perf.demand import Demand, Tokens
from batchscope.records.choices import Arrivals
from batchscope.records.settings import LoadSettings

_USUAL_TOKENS = 128
_DRAWS = 2000


def demand_of(load: LoadSettings, hit_rate: float | None, notes: list[str]) -> Demand:
    if load.speedup or load.arrivals is Arrivals.BURSTY:
        raise InputError(
            "Bursts and a trace's times are not modelled. Give the --rate of the busiest minute."
        )
    if load.arrivals is Arrivals.CONSTANT:
        notes.append("arrivals are taken to be random; evenly spaced ones wait less")
    prompt, output = _drawn(load.isl, "--isl"), _drawn(load.osl, "--osl")
    dataset = read_dataset(Path(load.dataset)) if load.dataset else None
    reusable, has_turns = float(load.prefix_tokens), dataset.has_turns if dataset else bool(load.turns)
    if dataset or load.turns:
        sizes = _sizes(load, dataset, prompt, output)
        prompt, reusable = Tokens(tuple(x.prompt for x in sizes)), fmean(x.reusable for x in sizes)
        output = output if load.osl or not dataset else Tokens(tuple(x.output for x in sizes))
    if dataset:
        if any(row.messages or isinstance(row.prompt, str) for row in dataset.rows):
            notes.append(f"the dataset's text is counted as {CHARACTERS_PER_TOKEN} characters a token")
        if hit_rate is None:
            whose = "conversations" if has_turns else "prompts"
            notes.append(
                f"prefixes that the dataset's {whose} share are not counted: --prefix-hit-rate gives them"
            )
    elif not (load.isl and load.osl):
        notes.append(f"--isl and --osl are {_USUAL_TOKENS} unless given, and nothing changes the answer more")
    if load.prefix_tokens >= prompt.mean:
        raise InputError(f"--prefix-tokens {load.prefix_tokens:,} is part of --isl, so it must be less.")
    return Demand(
        prompt=prompt,
        output=output,
        hit_rate=reusable / prompt.mean if hit_rate is None else hit_rate,
        shared_tokens=load.prefix_tokens,
        prefixes=load.prefixes,
        think_s=mean_pause_s(load, dataset),
        has_turns=has_turns and hit_rate is None,
    )


def _sizes(load: LoadSettings, dataset: Dataset | None, added: Tokens, output: Tokens) -> list[Size]:
    """Of a sample of the turns."""
    rng, turns = random.Random(0), Lengths.parse(load.turns or MOST_TURNS, "--turns")
    if dataset:
        rows = rng.sample(dataset.rows, min(len(dataset.rows), _DRAWS))
        sizes = [
            x
            for row in rows
            for x in sizes_of(row.turns[: turns.draw(rng)], output.mean, is_fixed=bool(load.osl))
        ]
    else:
        sizes, shared = [], load.prefix_tokens
        while len(sizes) < _DRAWS:
            made_up = [
                Row(
                    new_tokens=round(rng.choice(added.values)), output_tokens=round(rng.choice(output.values))
                )
                for _ in range(min(MOST_TURNS, turns.draw(rng)))
            ]
            sizes += (Size(x.prompt + shared, x.output, x.reusable + shared) for x in sizes_of(made_up, 1))
    return sizes


def describe_load(load: LoadSettings, demand: Demand) -> str:
    lengths = f"{demand.prompt.mean:,.0f} tokens in and {demand.output.mean:,.0f} out"
    rate = f"{load.rate[0]:,.8g} requests/s" if load.rate and len(load.rate) == 1 else "requests"
    cached = f", {demand.hit_rate:.0%} of the input reusable" * bool(demand.hit_rate)
    return f"{rate} of {lengths}{cached}" + f", within {load.slo}" * bool(load.slo)


def _drawn(spec: int | str | None, flag: str) -> Tokens:
    lengths, rng = Lengths.parse(spec or _USUAL_TOKENS, flag), random.Random(0)
    values = [lengths.draw(rng) for _ in range(1 if lengths.most == lengths.mean else _DRAWS)]
    scale = 1 if lengths.most else lengths.mean / fmean(values)  # a long tail is seldom drawn in proportion
    return Tokens(tuple(scale * value for value in values))
