"""The folder that a sweep leaves behind. docs/formats.md describes the format."""

import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import msgspec

from batchscope.errors import refuse_newer_format
from batchscope.records import stored
from batchscope.records.finding import Finding
from batchscope.records.iteration import EngineInfo, Iteration
from batchscope.records.load import Failure, Level, RequestRecord
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.records.settings import EngineSettings, LoadSettings
from batchscope.records.stored import Versioned, append_line, read_lines, write_json

FORMAT_VERSION = 1
_LONGEST_RECORD_BYTES = 1 << 21
_LEVEL = re.compile(rb'(?m)^\{"level": ?(\d{1,9})')
# A server that hangs, or cuts a stream, had begun to serve: that is worth keeping.
_UNSERVED = set(Failure) - {Failure.TIMEOUT, Failure.CUT_STREAM}
_HEADER_START = b'{"batchscope_iteration_log"'
CONTEXT_LENGTH = "the model's context length"


class Manifest(Versioned, frozen=True, kw_only=True):
    created: str
    description: str
    simulated: bool
    load: LoadSettings  # with the protocol, model and lengths that were chosen
    engine: EngineSettings | None  # as asked for; None when the server was the user's
    engine_info: EngineInfo | None
    environment: dict[str, str]
    server: ServerKind | None = None
    prompt_seed: int | None = None
    caption: str = ""
    resumed: tuple[str, ...] = ()  # when
    fingerprints: dict[str, str] = msgspec.field(default_factory=dict)  # of what the settings only name

    @property
    def context_tokens(self) -> int | None:
        """As the server's list of models gave it."""
        stated = self.fingerprints.get(CONTEXT_LENGTH, "")
        return int(stated) if re.fullmatch("[0-9]{1,15}", stated) else None


class RunFolder:
    def __init__(self, path: Path, *, made_by_us: bool = False) -> None:
        self.path = path
        self._made_by_us = made_by_us
        self.iterations_path = path / "iterations.jsonl"
        self.plot_path = path / "sweep.png"
        self._manifest_path = path / "run.json"
        self._requests_path = path / "requests.jsonl"
        self._unfinished_path = path / "unfinished.jsonl"
        self._levels_path = path / "levels.jsonl"
        self._findings_path = path / "findings.json"
        self._server_path = path / "server.json"

    @classmethod
    def create(cls, path: Path | None, *, resume: bool = False) -> Self:
        """With `resume`, what an earlier sweep left there is taken up, if it left anything."""
        if resume and path and ((run := cls(path)).exists() or run._has_only_begun()):
            return run
        path, made_by_us = stored.make_folder(path)
        return cls(path, made_by_us=made_by_us)

    def exists(self) -> bool:
        return self._manifest_path.is_file()

    def _has_only_begun(self) -> bool:
        return self.iterations_path.is_file() and list(self.path.iterdir()) == [self.iterations_path]

    def discard_if_unused(self) -> None:
        """A sweep that measured nothing must not block the same --out on the next try."""
        is_kept = self._unfinished_path.exists() or self._levels_path.exists()
        if not is_kept and all(record.failure in _UNSERVED for record in self.iter_requests()):
            for path in (self._manifest_path, self.iterations_path, self._requests_path, self._server_path):
                path.unlink(missing_ok=True)
            if self._made_by_us and not any(self.path.iterdir()):
                self.path.rmdir()

    def drop_half_lines(self) -> None:
        for path in (self._requests_path, self._levels_path, self.iterations_path, self._unfinished_path):
            stored.drop_half_line(path)

    def set_unfinished_aside(self) -> None:
        """A level that was cut short runs again whole, so its first requests move to their own file."""
        if not self.requests_bytes:
            return
        finished, size = len(self.read_levels()), 0
        with self._requests_path.open("r+b") as stream:
            for line in stream:
                if (found := _LEVEL.match(line)) and int(found[1]) >= finished:
                    with self._unfinished_path.open("ab") as aside:
                        stream.seek(size)
                        shutil.copyfileobj(stream, aside)
                    stream.truncate(size)
                    break
                size += len(line)
        for path in (self._findings_path, self.plot_path):
            path.unlink(missing_ok=True)

    def count_requests(self) -> int:
        count = 0
        for path in filter(Path.exists, (self._requests_path, self._unfinished_path)):
            with path.open("rb") as stream:
                count += sum(1 for _ in stream)
        return count

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self._manifest_path, manifest)

    def append_request(self, record: RequestRecord) -> None:
        append_line(self._requests_path, record)

    def append_level(self, level: Level) -> None:
        append_line(self._levels_path, level)

    def write_findings(self, findings: Iterable[Finding]) -> None:
        write_json(self._findings_path, list(findings))

    def write_server_logs(self, logs: list[ServerLog]) -> None:
        stored.write_whole(self._server_path, msgspec.json.encode(logs))

    def read_server_logs(self) -> list[ServerLog]:
        path = self._server_path
        return stored.read_json(path, list[ServerLog]) if path.exists() else []

    def read_manifest(self) -> Manifest:
        version = stored.read_json(self._manifest_path, Versioned).format_version
        refuse_newer_format(self.path, version, FORMAT_VERSION)
        return stored.read_json(self._manifest_path, Manifest)

    def read_levels(self) -> list[Level]:
        return list(read_lines(self._levels_path, Level))

    @property
    def requests_bytes(self) -> int:
        return self._requests_path.stat().st_size if self._requests_path.exists() else 0

    def iter_requests(self, from_byte: int = 0) -> Iterator[RequestRecord]:
        return read_lines(self._requests_path, RequestRecord, from_byte)

    def has_requests_past(self, levels: int) -> bool:
        """Only the file's end is read, so that a finished run pays nothing for the question."""
        if not (size := self.requests_bytes):
            return False
        with self._requests_path.open("rb") as stream:
            stream.seek(max(0, size - _LONGEST_RECORD_BYTES))
            return any(int(level) >= levels for level in _LEVEL.findall(stream.read()))

    def iter_iterations(self) -> Iterator[Iteration]:
        return read_lines(self.iterations_path, Iteration, skip=_HEADER_START)
