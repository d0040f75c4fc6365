"""The folders and JSON files that results are kept in."""

import itertools
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import msgspec

from batchscope.errors import InputError

RUNS = Path("runs")
T = TypeVar("T")


class Versioned(msgspec.Struct, frozen=True):
    format_version: int


def make_folder(path: Path | None) -> tuple[Path, bool]:
    """`path`, or else a new folder under runs/, and whether it is new. One that holds anything is refused."""
    if path is None:
        path = unused(RUNS / f"{datetime.now():%Y%m%d-%H%M%S}")
    try:
        is_new = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise InputError(f"{path} is not empty. Choose another --out, or remove it first.")
    except OSError as error:
        raise InputError(f"Cannot make the run folder {path}: {error.strerror}.") from error
    return path, is_new


def unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def drop_half_line(path: Path) -> None:
    """What is appended next must not be joined to what a kill left unfinished."""
    if path.exists():
        with path.open("r+b") as stream:
            stream.truncate(stream.read().rfind(b"\n") + 1)


def write_json(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def append_line(path: Path, value: object) -> None:
    with path.open("ab") as stream:
        stream.write(msgspec.json.encode(value) + b"\n")


def read_lines(path: Path, kind: type[T], from_byte: int = 0, *, skip: bytes | None = None) -> Iterator[T]:
    """`skip` is how lines of another kind begin."""
    if not path.exists():
        return
    with path.open("rb") as stream:
        stream.seek(from_byte)
        for number, line in enumerate(stream, 1):
            if skip and line.startswith(skip):
                continue
            try:
                yield decode(line, kind, f"{path}:{number}")
            except InputError:
                if line.strip() and line.endswith(b"\n"):  # a killed sweep may leave half a last line
                    raise


def decode(text: bytes, kind: type[T], place: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{place} is damaged, or is not part of a run folder: {error}.") from error
