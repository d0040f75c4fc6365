"""What is kept of a real server under one load: its evidence, and what each change to it gave."""

import contextlib
import io
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from batchscope.records.finding import Change
from tests.servers.recipes import Setup

RECORDINGS = Path(__file__).parents[2] / "tests" / "data" / "recordings"
HEALTHY = ("healthy", "compute_saturated")
SCRIPT, LOG, SCRAPES, RUN = "launch.sh", "server.log", "scrapes.prom", "run"
REPLIES = "scrapes.json"  # of a fleet's Prometheus
EVIDENCE = {"sweep": (RUN, SCRIPT), "log": ("*.log",), "scrapes": ("scrapes.*",)}
_LEAST_GAIN, _SOONER = 1.05, 0.8


def log_of(replica: int) -> str:
    return f"replica-{replica}.log"


class Case(Struct, frozen=True, kw_only=True):
    name: str
    setup: Setup
    load: str  # the flags of `diagnose sweep`
    grpc: bool = False
    causes: tuple[str, ...]  # any of these is right
    cure: Change | None = None  # known beforehand. It proves the fault when no advice does
    replicas: tuple[Setup, ...] = ()  # of a fleet, whose router `setup` is
    at_fault: int | None = None  # the replica, which a change is made to. Else all are, or the router
    reason: str | None = None  # for which the prefix cache misses most, as a sweep must say
    crosses_cliff: bool = False  # its levels do, and no fix is tried

    @property
    def is_healthy(self) -> bool:
        return "healthy" in self.causes

    @property
    def dataset(self) -> Path | None:
        words = self.load.split()
        return Path(words[words.index("--dataset") + 1]) if "--dataset" in words else None

    @property
    def is_open_loop(self) -> bool:
        return "--rate" in self.load


class Figures(Struct, frozen=True, kw_only=True):
    """Of the highest level."""

    output_tokens_per_s: float
    output_tokens_per_s_ci95: float | None
    mean_latency_ms: float | None
    mean_ttft_ms: float | None
    mean_itl_ms: float | None
    completed: int
    failed: int


class Attempt(Struct, frozen=True, kw_only=True):
    change: Change
    figures: Figures | None = None
    error: str | None = None  # why the server did not start, or served nothing

    def helps(self, before: Figures) -> bool:
        """Under arrivals, throughput cannot pass the rate, so latency counts too."""
        after = self.figures
        if not (after and after.mean_latency_ms and before.mean_latency_ms):
            return False
        gain = after.output_tokens_per_s / before.output_tokens_per_s
        is_sooner = (
            after.mean_latency_ms <= _SOONER * before.mean_latency_ms and after.failed <= before.failed
        )
        return gain >= _LEAST_GAIN or (gain >= 1 / _LEAST_GAIN and is_sooner)


class Recording(Struct, frozen=True, kw_only=True):
    case: Case
    measured_on: str
    figures: Figures
    attempts: list[Attempt] = []
    ports: tuple[int, ...] = ()  # of a fleet's replicas

    def attempt_of(self, change: Change) -> Attempt | None:
        return next((each for each in self.attempts if each.change == change), None)


class Store:
    """A folder with NAME.json and NAME.tar.xz for each recording."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.path.glob("*.json"))

    def read(self, name: str) -> Recording:
        return msgspec.json.decode((self.path / f"{name}.json").read_bytes(), type=Recording)

    def write(self, recording: Recording) -> None:
        text = msgspec.json.format(msgspec.json.encode(recording), indent=1)
        (self.path / f"{recording.case.name}.json").write_bytes(text + b"\n")

    def write_evidence(self, name: str, files: Mapping[str, bytes]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with tarfile.open(self.path / f"{name}.tar.xz", "w:xz") as archive:
            for file, content in files.items():
                entry = tarfile.TarInfo(file)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))

    @contextlib.contextmanager
    def evidence(self, name: str) -> Iterator[dict[str, list[Path]]]:
        """The paths of each kind that there is. Ollama has no metrics."""
        with tempfile.TemporaryDirectory() as folder, tarfile.open(self.path / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
            kinds = {
                kind: [x for name in names for x in sorted(Path(folder).glob(name))]
                for kind, names in EVIDENCE.items()
            }
            yield {kind: paths for kind, paths in kinds.items() if paths}
