"""The load flags as a demand on the performance model."""

import random
from pathlib import Path
from statistics import fmean

from batchscope.errors import InputError
from batchscope.loadgen.workloads.datasets import Row, read_dataset
from batchscope.loadgen.workloads.lengths import Lengths
from batchscope.perf.demand import Demand, Tokens
from batchscope.records.choices import Arrivals
from batchscope.records.settings import LoadSettings

_USUAL_TOKENS = 128
_DRAWS = 2000
_CHARACTERS_PER_TOKEN = 4


def demand_of(load: LoadSettings, hit_rate: float | None, notes: list[str]) -> Demand:
    if load.speedup or load.arrivals is Arrivals.BURSTY:
        raise InputError(
            "Bursts and a trace's times are not modelled. Give the --rate of the busiest minute."
        )
    if load.arrivals is Arrivals.CONSTANT:
        notes.append("arrivals are taken to be random; evenly spaced ones wait less")
    prompt, output = _drawn(load.isl, "--isl"), _drawn(load.osl, "--osl")
    if load.dataset:
        rows = read_dataset(Path(load.dataset)).rows
        rows = random.Random(0).sample(rows, min(len(rows), _DRAWS))
        prompt = Tokens(tuple(map(_prompt_tokens, rows)))
        if not load.osl:
            output = Tokens(tuple(row.output_tokens or _estimate(row.reply) or _USUAL_TOKENS for row in rows))
        if any(isinstance(row.prompt, str) for row in rows):
            notes.append(f"the dataset's text is counted as {_CHARACTERS_PER_TOKEN} characters a token")
        if hit_rate is None:
            notes.append(
                "prefixes that the dataset's prompts share are not counted: --prefix-hit-rate gives them"
            )
    elif not (load.isl and load.osl):
        notes.append(f"--isl and --osl are {_USUAL_TOKENS} unless given, and nothing changes the answer more")
    if load.prefix_tokens >= prompt.mean:
        raise InputError(f"--prefix-tokens {load.prefix_tokens:,} is part of --isl, so it must be less.")
    return Demand(
        prompt=prompt,
        output=output,
        hit_rate=load.prefix_tokens / prompt.mean if hit_rate is None else hit_rate,
        shared_tokens=load.prefix_tokens,
        prefixes=load.prefixes,
    )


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


def _prompt_tokens(row: Row) -> float:
    return (
        row.input_tokens or (len(row.prompt) if isinstance(row.prompt, list) else _estimate(row.prompt)) or 1
    )


def _estimate(text: str | None) -> float:
    return max(1, len(text) / _CHARACTERS_PER_TOKEN) if text else 0
