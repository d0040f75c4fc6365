"""Time `diagnose report` on a long run, and size what it writes.

A short simulated sweep is lengthened: its last level's steps and requests repeat, with the clock going on.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec import structs

from batchscope.records.run_folder import RunFolder
from benchmarks.commands import diagnose, print_table
from benchmarks.cost import run_python

_SCENARIO = Path(__file__).parents[1] / "scenarios" / "kv-cap.yaml"


def lengthen(run: RunFolder, iterations: int) -> int:
    """Gives the count of requests."""
    *lighter, top = run.read_levels()
    steps, records = list(run.iter_iterations()), list(run.iter_requests())
    lap = [step for step in steps if step.start_s >= top.start_s]
    served = [record for record in records if record.level == len(lighter)]
    lap_s, laps, count = top.end_s - top.start_s, 0, len(records)
    with run.iterations_path.open("ab") as log:
        for number, (index, step) in zip(range(len(steps), iterations), itertools.cycle(enumerate(lap))):
            laps += not index
            moved = structs.replace(
                step, iteration=steps[0].iteration + number, start_s=step.start_s + laps * lap_s
            )
            log.write(msgspec.json.encode(moved) + b"\n")
    for added_s, record in itertools.product((n * lap_s for n in range(1, laps + 1)), served):
        run.append_request(
            structs.replace(record, start_s=record.start_s + added_s, end_s=record.end_s + added_s)
        )
        count += 1
    (run.path / "levels.jsonl").unlink()
    ends = {"full_load_end_s": top.full_load_end_s + laps * lap_s, "end_s": top.end_s + laps * lap_s}
    for level in (*lighter, structs.replace(top, **ends)):
        run.append_level(level)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=1_000_000)
    iterations = parser.parse_args().iterations
    with tempfile.TemporaryDirectory() as folder:
        run, rows = RunFolder(Path(folder, "run")), []
        diagnose("sweep", "--scenario", str(_SCENARIO), "--device", "sim", "--out", str(run.path))
        requests = lengthen(run, iterations)
        print(f"{iterations:,} iterations and {requests:,} requests", file=sys.stderr)
        for suffix in ("html", "md", "ipynb"):
            (out := Path(folder, suffix)).mkdir()
            cost = run_python(
                ["-m", "batchscope", "report", str(run.path), "--out", str(out / f"r.{suffix}"), "--json"]
            )
            result = msgspec.json.decode(cost.output)
            if (result["findings"][0]["cause"], len(result["figures"])) != ("kv_pool_exhausted", 5):
                sys.exit(f"The report is wrong: {result}")
            size_mb = sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) / 1e6
            rows.append([suffix, f"{cost.wall_s:.1f}", f"{size_mb:.2f}", f"{cost.peak_mb:.0f}"])
        print_table(["Format", "Seconds", "Size, MB", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main()
