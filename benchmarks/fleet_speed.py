"""What a day of a large fleet costs to diagnose: python -m benchmarks.fleet_speed

100 invented replicas are scraped every 15 s. Five have a full pool for 40 minutes, and one is slow for
two hours. Filling the real Prometheus takes some minutes. The files hold no histograms' buckets.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.commands import print_table
from benchmarks.cost import run_python
from tests.servers.fleet import prometheus_holding
from tests.servers.rig import running
from tests.support import fleets

_POINTS, _REPLICAS = 5760, 100
_REPLY, _PANEL = "A saved reply", "Grafana's CSV"
_FAULTS = {"kv_pool_exhausted": 5, "replica_imbalance": 1}
_OVERLAPPING = {"--storage.tsdb.allow-overlapping-blocks": None}


def make_pods() -> list[fleets.Pod]:
    pods = [fleets.Pod(f"llm-7d9f8c6b5-{n:05x}", _POINTS) for n in range(_REPLICAS)]
    for pod in pods[10:15]:
        pod.during(2000, 2160, running=12, waiting=40, kv=0.99)
    pods[50].during(4000, 4480, running=36, slowdown=3)
    pods[70].restarts_at = 3000
    return pods


def measure(title: str, *arguments: str) -> list[str]:
    cost = run_python(["-m", "batchscope", "analyze", *arguments, "--json"])
    findings = json.loads(cost.output)["findings"]
    found = {each["cause"]: len(each["replicas"]) for each in findings if each["cause"] != "healthy"}
    return [
        title,
        f"{cost.wall_s:.1f}",
        f"{cost.peak_mb:,.0f}",
        "yes" if found == _FAULTS else f"no: {found}",
    ]


def write(title: str, path: Path) -> None:
    pods = make_pods()
    series = fleets.series_of(*pods, buckets=False)
    with path.open("w") as stream:
        if title == _REPLY:
            fleets.write_reply(series, stream)
        elif title == _PANEL:
            fleets.write_panel((x for x in series if "_seconds" not in x[0]["__name__"]), stream)
        else:
            lines = fleets.log_lines(*pods)
            stream.writelines(f"{time.isoformat()} ecs/llm/{pod} {line}\n" for pod, time, line in lines)


def rows(folder: Path, *, with_prometheus: bool) -> Iterator[list[str]]:
    pods, path = make_pods(), folder / "fleet"
    for title in (_REPLY, _PANEL, "One log"):
        with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts at its parent's
            apart.submit(write, title, path).result()
        yield measure(f"{title}, {path.stat().st_size / 1e6:,.0f} MB", str(path))
    if with_prometheus:
        parts = (fleets.series_of(*pods[first : first + 10]) for first in range(0, _REPLICAS, 10))
        with running(prometheus_holding(parts, folder / "prometheus", _OVERLAPPING)) as server:
            since, until = (str(int(time_s)) for time_s in pods[0].times_s[[0, -1]])
            yield measure(
                "A real Prometheus, with histograms", server.url, "--since", since, "--until", until
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files-only", action="store_true", help="leave the real Prometheus out")
    with tempfile.TemporaryDirectory() as folder:
        measured = rows(Path(folder), with_prometheus=not parser.parse_args().files_only)
        print_table(["From", "Seconds", "Peak MB", "Both faults, on their replicas alone"], measured)


if __name__ == "__main__":
    main()
