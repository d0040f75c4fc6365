"""The folder that a sweep leaves behind. docs/formats.md describes the format."""

import itertools
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from batchscope.errors import InputError, refuse_newer_format
from batchscope.records.finding import Finding
from batchscope.records.iteration import EngineInfo
from batchscope.records.load import Level, RequestRecord
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.records.settings import EngineSettings, LoadSettings

FORMAT_VERSION = 1
T = TypeVar("T")


class _Versioned(msgspec.Struct, frozen=True):
    format_version: int


class Manifest(_Versioned, frozen=True, kw_only=True):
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


class RunFolder:
    def __init__(self, path: Path, *, made_by_us: bool = False) -> None:
        self.path = path
        self._made_by_us = made_by_us
        self.iterations_path = path / "iterations.jsonl"
        self.plot_path = path / "sweep.png"
        self._manifest_path = path / "run.json"
        self._requests_path = path / "requests.jsonl"
        self._levels_path = path / "levels.jsonl"
        self._findings_path = path / "findings.json"
        self._server_path = path / "server.json"

    @classmethod
    def create(cls, path: Path | None) -> Self:
        """Make `path`, or else a new folder under runs/. A folder that holds anything is never reused."""
        if path is None:
            stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
            names = itertools.chain([stamp], (f"{stamp}-{n}" for n in itertools.count(2)))
            path = next(p for name in names if not (p := Path("runs", name)).exists())
        try:
            made_by_us = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise InputError(f"{path} is not empty. Choose another --out, or remove it first.")
        except OSError as error:
            raise InputError(f"Cannot make the run folder {path}: {error.strerror}.") from error
        return cls(path, made_by_us=made_by_us)

    def exists(self) -> bool:
        return self._manifest_path.is_file()

    def discard_if_unused(self) -> None:
        """A sweep that measured nothing must not block the same --out on the next try."""
        if all(record.failure for record in self.iter_requests()):
            for path in (self._manifest_path, self.iterations_path, self._requests_path, self._server_path):
                path.unlink(missing_ok=True)
            if self._made_by_us and not any(self.path.iterdir()):
                self.path.rmdir()

    def write_manifest(self, manifest: Manifest) -> None:
        _write_json(self._manifest_path, manifest)

    def append_request(self, record: RequestRecord) -> None:
        _append_line(self._requests_path, record)

    def append_level(self, level: Level) -> None:
        _append_line(self._levels_path, level)

    def write_findings(self, findings: Iterable[Finding]) -> None:
        _write_json(self._findings_path, list(findings))

    def write_server_logs(self, logs: list[ServerLog]) -> None:
        """Replaced whole, so that a kill leaves the one before."""
        draft = self._server_path.with_suffix(".part")
        draft.write_bytes(msgspec.json.encode(logs))
        draft.replace(self._server_path)

    def read_server_logs(self) -> list[ServerLog]:
        path = self._server_path
        return _decode(path.read_bytes(), list[ServerLog], str(path)) if path.exists() else []

    def read_manifest(self) -> Manifest:
        text = self._manifest_path.read_bytes()
        version = _decode(text, _Versioned, str(self._manifest_path)).format_version
        refuse_newer_format(self.path, version, FORMAT_VERSION)
        return _decode(text, Manifest, str(self._manifest_path))

    def read_levels(self) -> list[Level]:
        return list(_read_lines(self._levels_path, Level))

    @property
    def requests_bytes(self) -> int:
        return self._requests_path.stat().st_size if self._requests_path.exists() else 0

    def iter_requests(self, from_byte: int = 0) -> Iterator[RequestRecord]:
        return _read_lines(self._requests_path, RequestRecord, from_byte)


def _write_json(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _append_line(path: Path, value: object) -> None:
    with path.open("ab") as stream:
        stream.write(msgspec.json.encode(value) + b"\n")


def _read_lines(path: Path, kind: type[T], from_byte: int = 0) -> Iterator[T]:
    if not path.exists():
        return
    with path.open("rb") as stream:
        stream.seek(from_byte)
        for number, line in enumerate(stream, 1):
            try:
                yield _decode(line, kind, f"{path}:{number}")
            except InputError:
                if line.strip() and line.endswith(b"\n"):  # a killed sweep may leave half a last line
                    raise


def _decode(text: bytes, kind: type[T], place: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{place} is damaged, or is not part of a run folder: {error}.") from error
