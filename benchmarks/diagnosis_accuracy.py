"""Score the diagnosis against the scheduler's own record, on seeded random runs of the simulated engine.

The record of a run is the reason for which admission stopped in most of its steps. The diagnosis sees
neither that reason nor the count of reserved blocks. A run lasts 65 s, and is unconstrained if its reason is
`none`. The pool's three causes all agree with `kv_blocks`, and `healthy` and `compute_saturated` with `none`.
The record knows nothing of the host, so `host_bound` always counts as wrong.
"""

import argparse
import itertools
import math
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.input_file import parse_lines
from batchscope.engine.iteration_log import triton_line
from batchscope.records.choices import Device, Policy
from batchscope.records.finding import Cause
from batchscope.records.iteration import EngineInfo, Iteration, Limit
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.records.settings import EngineSettings
from batchscope.workflows.in_process import InProcessLoad
from benchmarks.simulated import drawn_requests, own_lines, simulated_core, vllm_lines

RUN_S = 65  # six of vLLM's lines
NO_ALARM = (Cause.HEALTHY, Cause.COMPUTE_SATURATED, Cause.UNDETERMINED)
AGREEING = {
    Limit.NONE: (Cause.HEALTHY, Cause.COMPUTE_SATURATED),
    Limit.KV_BLOCKS: (Cause.KV_POOL_EXHAUSTED, Cause.KV_OVER_RESERVED, Cause.PREEMPTION_THRASH),
    Limit.BATCH_SIZE: (Cause.BATCH_SIZE_CAP,),
    Limit.TOKEN_BUDGET: (Cause.TOKEN_BUDGET_CAP,),
    Limit.STATIC_BATCH: (Cause.STATIC_BATCHING,),
}
OWN, TRITON, VLLM = "Our log", "Triton's line", "vLLM's line"
THINNED = "vLLM's fields, and our launch command"


@dataclass(frozen=True)
class Run:
    settings: EngineSettings
    info: EngineInfo
    steps: list[Iteration]
    record: Limit
    tokens_per_s: float


@dataclass(frozen=True)
class Result:
    record: Limit
    causes: dict[str, Cause]  # the top one, by what the diagnosis was shown
    is_like_vllm: bool  # it evicts, and chunks its prompts


def simulate(seed: int, seconds: float = RUN_S, *, asks_for_more: bool = True, **changes: Any) -> Run:
    """`changes` are to the seed's engine settings. Without `asks_for_more`, max_tokens is exact."""
    rng = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    clients, prompt, output = between(2, 256), between(16, 4096), between(16, 512)
    spread = rng.choice([1, 1.5, 3])  # lengths run from the mean divided by this to the mean times this
    unused_max_tokens = between(256, 32_768) if rng.random() < 0.25 else 0
    longest_prompt = math.ceil(prompt * spread)
    longest = longest_prompt + math.ceil(output * spread) + unused_max_tokens + 64
    chunked = rng.random() < 0.8
    budget = 2 ** rng.randint(6, 14) if rng.random() < 0.5 else 8192
    settings = EngineSettings(
        device=Device.SIM,
        policy=rng.choices(list(Policy), weights=[50, 35, 15])[0],
        max_batch_size=between(1, 128) if rng.random() < 0.35 else 2048,
        max_num_tokens=budget if chunked else max(budget, longest_prompt),
        max_kv_tokens=between(longest, max(4 * longest, 65_536)) if rng.random() < 0.45 else 0,
        tokens_per_block=rng.choice([16, 32, 64]),
        chunked_prefill=chunked,
    )

    def length(mean: int) -> int:
        return between(math.ceil(mean / spread), math.floor(mean * spread))

    settings = structs.replace(settings, **changes)
    core = simulated_core(settings)
    requests = drawn_requests(lambda: (length(prompt), length(output)), unused_max_tokens * asks_for_more)
    # Half the logs begin with a lone request, as a sweep's does.
    light = list(InProcessLoad(core, itertools.islice(requests, rng.choice([0, 1])), 1).steps())
    end_s, load = core.clock.now_s() + seconds, InProcessLoad(core, requests, clients)
    loaded = list(itertools.takewhile(lambda step: step.start_s < end_s, load.steps()))
    tokens = sum(time_s <= end_s for sent in load.sent for time_s in sent.times_s)
    record = Counter(step.stopped_by for step in loaded).most_common(1)[0][0]
    return Run(settings, core.info, light + loaded, record, tokens / seconds)


def own_view(run: Run) -> list[ServerLog]:
    return _read(own_lines(run.info, run.steps, hidden=("stopped_by", "kv_blocks_reserved")))


def views(run: Run) -> dict[str, list[ServerLog]]:
    settings, thinned = run.settings, _read(vllm_lines(run.steps))
    launch = (
        f"diagnose serve --policy {settings.policy} --max-batch-size {settings.max_batch_size} "
        f"--max-num-tokens {settings.max_num_tokens} --tokens-per-block {settings.tokens_per_block}"
    ) + " --no-chunked-prefill" * (not settings.chunked_prefill)
    return {
        OWN: own_view(run),
        TRITON: _read([triton_line(step) for step in run.steps]),
        VLLM: thinned,
        # vLLM never reserves and has no static batches, so its name misleads for those policies.
        THINNED: _read([launch]) + [structs.replace(log, server=ServerKind.BATCHSCOPE) for log in thinned],
    }


def _read(lines: list[str]) -> list[ServerLog]:
    return parse_lines(lines, "log").logs


def score(seed: int, seconds: float = RUN_S) -> Result:
    run = simulate(seed, seconds)
    causes = {name: diagnose(Evidence(logs))[0].cause for name, logs in views(run).items()}
    is_like_vllm = run.settings.policy is Policy.MAX_UTILIZATION and run.settings.chunked_prefill
    return Result(run.record, causes, is_like_vllm)


def summary_row(title: str, results: list[Result], view: str) -> list[str]:
    free = [result.causes[view] for result in results if result.record is Limit.NONE]
    agreed = sum(result.causes[view] in AGREEING[result.record] for result in results)
    unsure = sum(result.causes[view] is Cause.UNDETERMINED for result in results)
    alarms = sum(cause not in NO_ALARM for cause in free)
    shares = [(agreed, len(results)), (unsure, len(results)), (alarms, len(free))]
    return [title, *(f"{part} of {whole} ({part / max(1, whole):.1%})" for part, whole in shares)]


def confusion(results: list[Result], view: str) -> list[list[str]]:
    counts = Counter((result.causes[view], result.record) for result in results)
    rows = [[f"`{cause}`", *(str(counts[cause, record] or "") for record in Limit)] for cause in Cause]
    return [["Top cause", *(f"`{record}`" for record in Limit)], *(row for row in rows if any(row[1:]))]


def print_table(title: str, rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        print(f"| {' | '.join(row)} |".replace("|  |", "| |").replace("|  |", "| |"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=10_000, help="it was tuned on seeds below 1,000")
    parser.add_argument("--jobs", type=int, default=2, help="processes")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(score, range(arguments.first_seed, arguments.first_seed + arguments.runs)))
    like_vllm = [result for result in results if result.is_like_vllm]
    rows = [["The diagnosis sees", "Agrees", "`undetermined`", "Alarms on unconstrained runs"]]
    rows += [summary_row(view, results, view) for view in (OWN, TRITON, THINNED, VLLM)]
    rows += [summary_row(f"{VLLM}, in the runs that schedule as vLLM does", like_vllm, VLLM)]
    print_table("All runs are simulated.", rows)
    for view in (OWN, VLLM):
        print_table(f"{view}, against the scheduler's record:", confusion(results, view))


if __name__ == "__main__":
    main()
