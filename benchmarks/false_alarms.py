"""Count what is said of simulated servers that are nearly idle under random arrivals.

Each has default settings. Its rate keeps 0.2 to 16 requests in flight, and prompts take at most a fifth of
its time. A fault is an alarm wherever it stands among the findings.
"""

import argparse
import itertools
import math
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.input_file import parse_lines
from batchscope.engine.iteration_log import triton_line
from batchscope.records.choices import Device
from batchscope.records.finding import Cause
from batchscope.records.settings import EngineSettings
from batchscope.workflows.in_process import InProcessLoad
from benchmarks.diagnosis_accuracy import print_table
from benchmarks.simulated import drawn_requests, own_lines, simulated_core, vllm_lines

_STEP_S, _PROMPT_TOKENS_PER_S = 0.007, 40_000  # roughly, of the simulated card
_MOST_STEPS = 5000  # of a log that has a line for each


def alarms(seed: int) -> dict[str, set[Cause]]:
    """By what the diagnosis was shown."""
    rng = random.Random(seed)

    def between(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    prompt, output, seconds = between(32, 8000), between(16, 1000), between(60, 1800)
    rate = min(between(0.2, 16) / (output * _STEP_S), 0.2 * _PROMPT_TOKENS_PER_S / prompt)
    arrivals = itertools.accumulate((rng.expovariate(rate) for _ in itertools.count()), initial=0.0)
    requests = drawn_requests(
        lambda: (round(between(prompt / 2, 2 * prompt)), round(between(output / 2, 2 * output)))
    )
    core = simulated_core(EngineSettings(device=Device.SIM))
    steps = list(
        InProcessLoad(core, requests, times_s=itertools.takewhile(lambda s: s < seconds, arrivals)).steps()
    )
    views = {
        "vLLM's line": vllm_lines(steps),
        "Triton's line": [triton_line(step) for step in steps[:_MOST_STEPS]],
        "Our log": own_lines(core.info, steps[:_MOST_STEPS]),
    }
    found = {name: diagnose(Evidence(parse_lines(lines, "log").logs)) for name, lines in views.items()}
    return {name: {each.cause for each in findings} - {Cause.HEALTHY} for name, findings in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument(
        "--first-seed", type=int, default=10_000, help="the diagnosis was tuned on seeds below 1,000"
    )
    arguments = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(alarms, range(arguments.first_seed, arguments.first_seed + arguments.runs)))
    rows = [["The diagnosis sees", "Names a fault", "Causes other than `healthy`"]]
    for view in results[0]:
        causes = Counter(cause for result in results for cause in result[view])
        faults = sum(bool(result[view] - {Cause.UNDETERMINED}) for result in results)
        rows.append(
            [
                view,
                f"{faults} of {len(results)}",
                ", ".join(f"`{x}` {n}" for x, n in causes.items()) or "none",
            ]
        )
    print_table("All runs are simulated.", rows)


if __name__ == "__main__":
    main()
