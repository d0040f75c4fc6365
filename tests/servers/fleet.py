"""Real replicas behind a real router, with a real Prometheus that scrapes them all."""

import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tests.servers.install import installed
from tests.servers.recipes import Settings, Setup
from tests.servers.rig import DidNotStart, Running, get, prepared, running
from tests.support.fleets import Series, write_openmetrics

_READY_S = 60


@dataclass(frozen=True)
class RunningFleet:
    router: Running
    replicas: list[Running]
    prometheus: Running


@contextlib.contextmanager
def running_fleet(router: Setup, replicas: Sequence[Setup], folder: Path) -> Iterator[RunningFleet]:
    workers = [prepared(setup, folder / f"replica-{n}") for n, setup in enumerate(replicas)]
    with running(*workers):
        targets = tuple(f"127.0.0.1:{each.port}" for each in workers)
        front = prepared(replace(router, targets=targets), folder / "router")
        scraped = (*targets, f"127.0.0.1:{front.metrics_port}")
        prometheus = prepared(Setup("prometheus", targets=scraped), folder / "prometheus")
        with running(front, prometheus):
            _wait_until(lambda: _healthy_workers(front) == len(workers), "the router lacks workers")
            _wait_until(lambda: _scraped_targets(prometheus) == len(scraped), "Prometheus lacks targets")
            yield RunningFleet(front, workers, prometheus)


def promtool(*words: str | Path, cwd: Path) -> None:
    done = subprocess.run(
        [installed("promtool") / "bin" / "promtool", *words], cwd=cwd, capture_output=True, text=True
    )
    assert not done.returncode, done.stdout + done.stderr


def prometheus_holding(
    parts: Iterable[Iterable[Series]], folder: Path, flags: Settings | None = None
) -> Running:
    """Prepared, with those series in its storage. Each part is loaded whole."""
    server = prepared(Setup("prometheus", {"--storage.tsdb.retention.time": "100y", **(flags or {})}), folder)
    for series in parts:
        with (folder / "series.txt").open("w") as stream:
            write_openmetrics(series, stream)
        promtool(
            "tsdb",
            "create-blocks-from",
            "openmetrics",
            "--max-block-duration=54h",
            "series.txt",
            "data",
            cwd=folder,
        )
    return server


def _healthy_workers(router: Running) -> int:
    return sum(each["is_healthy"] for each in json.loads(get(router.port, "/workers")[1])["workers"])


def _scraped_targets(prometheus: Running) -> int:
    return len(json.loads(get(prometheus.port, "/api/v1/query?query=up==1")[1])["data"]["result"])


def _wait_until(is_ready: Callable[[], bool], otherwise: str) -> None:
    deadline_s = time.monotonic() + _READY_S
    while not is_ready():
        if time.monotonic() > deadline_s:
            raise DidNotStart(otherwise)
        time.sleep(0.25)
