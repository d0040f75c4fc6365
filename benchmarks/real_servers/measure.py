"""Sweep a running server as a user would, and collect what it shows meanwhile."""

import contextlib
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from batchscope.records.finding import Finding
from batchscope.records.run_folder import RunFolder
from batchscope.workflows.analyze import analyze
from batchscope.workflows.source_options import SourceOptions
from benchmarks.real_servers.recording import LOG, REPLIES, RUN, SCRAPES, SCRIPT, Case, Figures, log_of
from tests.servers.fleet import RunningFleet
from tests.servers.install import CACHE
from tests.servers.recipes import SCRAPE_INTERVAL_S
from tests.servers.rig import Running, get

_TIMEOUT_S = 1500
# Its requests are large, and no cause reads them.
_KEPT_OF_A_RUN = ("run.json", "levels.jsonl", "server.json")


class ServedNothing(Exception):
    pass


@dataclass(frozen=True)
class Measured:
    figures: Figures
    evidence: dict[str, bytes]
    ports: tuple[int, ...] = ()
    from_prometheus: Finding | None = None  # as it ran, where the recording has its saved reply


def measure(server: Running, case: Case, start_up: bytes) -> Measured:
    """`start_up` is the log as it was before any load. The lines of earlier loads are left out."""
    logged_bytes = server.log.stat().st_size
    flags = ["--url", server.grpc_url if case.grpc else server.url, "--server-log", str(server.log)]
    flags += ["--metrics-url", server.metrics_url] * bool(server.launch.metrics_port)
    with _scraping(server) as scrapes:
        figures, files = _sweep(case, flags)
    files[SCRIPT] = server.script.read_bytes()
    files[LOG] = start_up + server.log.read_bytes()[logged_bytes:]
    files[SCRAPES] = b"".join(scrapes)
    return Measured(figures, {name: anonymous(text, server) for name, text in files.items() if text})


def measure_fleet(fleet: RunningFleet, case: Case) -> Measured:
    """The sweep is given each one's metrics. The logs and Prometheus are left to speak alone."""
    servers, start_s = (*fleet.replicas, fleet.router), time.time()
    flags = [word for each in servers for word in ("--metrics-url", each.metrics_url)]
    figures, files = _sweep(case, ["--url", fleet.router.url, *flags])
    files |= {log_of(number): each.log.read_bytes() for number, each in enumerate(fleet.replicas)}
    query = {"query": '{__name__=~"(vllm|sglang|smg|process).*"}', "step": SCRAPE_INTERVAL_S}
    asked = urlencode(query | {"start": start_s, "end": time.time()})
    files[REPLIES] = get(fleet.prometheus.port, f"/api/v1/query_range?{asked}")[1]
    for each in servers:
        files = {name: anonymous(text, each) for name, text in files.items()}
    live = analyze([fleet.prometheus.url], options=SourceOptions(since_s=start_s)).findings[0]
    return Measured(figures, files, tuple(each.port for each in fleet.replicas), live)


def _sweep(case: Case, flags: list[str]) -> tuple[Figures, dict[str, bytes]]:
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(Path(scratch, RUN))
        done = subprocess.run(
            [sys.executable, "-m", "batchscope", "sweep", *flags, *shlex.split(case.load), "--out", run.path],
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S,
        )
        if done.returncode:
            raise ServedNothing(done.stderr.strip()[-500:])
        level = run.read_levels()[-1]
        files = {f"{RUN}/{x.name}": x.read_bytes() for x in run.path.iterdir() if x.name in _KEPT_OF_A_RUN}
    figures = Figures(
        output_tokens_per_s=level.output_tokens_per_s,
        output_tokens_per_s_ci95=level.output_tokens_per_s_ci95,
        mean_latency_ms=level.latency_ms.mean,
        mean_ttft_ms=level.ttft_ms.mean,
        mean_itl_ms=level.itl_ms.mean,
        completed=level.completed,
        failed=level.failed,
    )
    return figures, files


def anonymous(text: bytes, server: Running) -> bytes:
    """Without this machine's name and folders."""
    for folder, shown in {
        server.folder: "/srv",
        CACHE: "/opt",
        CACHE.parent: "/src",
        Path.home(): "~",
    }.items():
        text = text.replace(bytes(folder), shown.encode())
    return re.sub(rb"(?<![\w-])%b(?![\w-])" % re.escape(socket.gethostname().encode()), b"localhost", text)


@contextlib.contextmanager
def _scraping(server: Running) -> Iterator[list[bytes]]:
    scrapes, stop = list[bytes](), threading.Event()

    def poll() -> None:
        while not stop.wait(SCRAPE_INTERVAL_S):
            status, body = get(server.metrics_port, "/metrics")
            if status == 200:
                scrapes.append(re.sub(rb"(?m)^[^#\n].*", rb"\g<0> %d" % (time.time() * 1e3), body))

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield scrapes
    finally:
        stop.set()
        thread.join()
