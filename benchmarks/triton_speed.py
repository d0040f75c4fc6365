"""Time `diagnose analyze` on a long Triton log, beside a plain loop of json.loads over the same lines.

Each figure is of a whole process, start-up included, and is the least of several runs. The docs' are of
`--lines 10 1000000 --repeats 1`. For an escaped line, the loop's one call gives only a string.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from msgspec import structs

from batchscope.engine.iteration_log import triton_line
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from batchscope.workflows.in_process import InProcessLoad
from benchmarks.cost import Cost, run_python
from benchmarks.simulated import drawn_requests, simulated_core

_SIMULATED_STEPS = 50_000  # repeated, with the counter and the clock going on
# A real server's line has these too.
_MEMORY = {
    "Runtime CPU Memory Usage": 51200,
    "Runtime GPU Memory Usage": 1900000000,
    "Runtime Pinned Memory Usage": 540000000,
}
# It keeps nothing, and takes an escaped message only as far as its string, so no loop could do less.
_PLAIN_LOOP = """
import json, sys
for line in open(sys.argv[1]):
    json.loads(line.partition("] ")[2])
"""


def write_log(path: Path, num_lines: int, *, escaped: bool) -> None:
    rng = random.Random(0)
    core = simulated_core(EngineSettings(device=Device.SIM, max_kv_tokens=2560))
    source = InProcessLoad(
        core, drawn_requests(lambda: (rng.randint(64, 256), rng.randint(64, 256))), 80
    ).steps()
    steps = [next(source) for _ in range(min(num_lines, _SIMULATED_STEPS))]
    lap_s = core.clock.now_s() - steps[0].start_s
    memory = json.dumps(_MEMORY, separators=(",", ":"))[1:-1].replace('"', '\\"')
    with path.open("w") as file:
        for number in range(num_lines):
            laps, index = divmod(number, len(steps))
            step = structs.replace(
                steps[index], iteration=number, start_s=steps[index].start_s + laps * lap_s
            )
            line = triton_line(step).replace('\\"Timestamp', f'{memory},\\"Timestamp')
            if not escaped:
                line = line.replace('"{', "{").replace('\\"', '"').removesuffix('"')
            file.write(line + "\n")


def measure(arguments: list[str], repeats: int) -> Cost:
    return min((run_python(arguments) for _ in range(repeats)), key=lambda cost: cost.cpu_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lines", type=int, nargs="+", default=[10, 1_000_000, 10_000_000], help="10M take 6 GB of disk"
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(
        "| Lines | Form | `analyze` CPU s | Wall s | Peak MB | `json.loads` loop, CPU s |\n"
        + "| --- " * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "triton.log"
        for num_lines in arguments.lines:
            for form in ("plain", "escaped"):
                write_log(path, num_lines, escaped=form == "escaped")
                ours = measure(["-m", "batchscope", "analyze", "--json", str(path)], arguments.repeats)
                result = json.loads(ours.output)
                found = result["findings"][0]["cause"], result["inputs"][0]["lines_read"]
                if found != ("kv_pool_exhausted", num_lines):
                    raise SystemExit(f"The log was misread: {found}")
                loop = measure(["-c", _PLAIN_LOOP, str(path)], arguments.repeats)
                figures = f"{ours.cpu_s:.2f} | {ours.wall_s:.2f} | {ours.peak_mb:.0f} | {loop.cpu_s:.2f}"
                print(f"| {num_lines:,} | {form} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
