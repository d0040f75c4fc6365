"""The folders and JSON files that results are kept in."""

import contextlib
import itertools
import mmap
import os
import shlex
import sys
from collections.abc import Iterator
from datetime import datetime
from io import FileIO
from pathlib import Path
from typing import TypeVar

import msgspec

from batchscope.errors import InputError
from batchscope.records.text import LONGEST_LINE_BYTES, read_whole, spell_size

RUNS = Path("runs")
_LARGEST_JSON_BYTES = 1 << 28
T = TypeVar("T")


class Versioned(msgspec.Struct, frozen=True):
    format_version: int


def make_folder(path: Path | None) -> tuple[Path, bool]:
    """`path`, or else a new folder under runs/, and whether it is new. One that holds anything is refused."""
    chosen = path or unused(RUNS / f"{datetime.now():%Y%m%d-%H%M%S}")
    try:
        try:
            chosen.mkdir(parents=True)
            return chosen, True
        except FileExistsError:
            if path is None and chosen.exists():  # another run has just taken the name
                return make_folder(None)
        if any(chosen.iterdir()):
            command = f"diagnose sweep --resume {shlex.quote(str(chosen))}"
            hint = (
                f" Or, to keep its levels and measure only those that it lacks: {command}"
                * (chosen / "run.json").exists()
            )
            raise InputError(f"{chosen} is not empty. Choose another --out.{hint}")
    except OSError as error:
        raise InputError(f"Cannot make the run folder {chosen}: {error.strerror}.") from error
    return chosen, False


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The system lifts the lock however its holder ends."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"{folder} is being written by another process.") from error
        except OSError:  # some network file systems have no locks
            pass
        yield
    finally:
        os.close(descriptor)


def unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def drop_half_line(path: Path) -> None:
    """What is appended next must not be joined to what a kill left unfinished."""
    if path.exists() and path.stat().st_size:
        with path.open("r+b") as stream:
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                size = data.rfind(b"\n") + 1
            stream.truncate(size)


def write_json(path: Path, value: object) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_whole(path: Path, data: bytes) -> None:
    """A kill or a full disk leaves the file as it was."""
    draft = path.with_name(f".{path.name}.part")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def append_line(path: Path, value: object) -> None:
    with path.open("ab", buffering=0) as stream:
        append_whole(stream, msgspec.json.encode(value) + b"\n")


def append_whole(stream: FileIO, data: bytes) -> None:
    """All or nothing: on a full disk, part of a line would spoil the next one."""
    written = 0
    try:
        while written < len(data):
            written += stream.write(data[written:])
    except OSError as error:
        with contextlib.suppress(OSError):  # a pipe cannot take anything back
            stream.truncate(os.fstat(stream.fileno()).st_size - written)
        raise OSError(error.errno, error.strerror, str(stream.name)) from error


def read_lines(path: Path, kind: type[T], from_byte: int = 0, *, skip: bytes | None = None) -> Iterator[T]:
    """`skip` is how lines of another kind begin."""
    if not path.exists():
        return
    with path.open("rb") as stream:
        stream.seek(from_byte)
        for number, line in enumerate(iter(lambda: stream.readline(LONGEST_LINE_BYTES), b""), 1):
            if len(line) == LONGEST_LINE_BYTES:
                raise InputError(f"{path}:{number} is damaged: it is over {spell_size(len(line))} long.")
            if skip and line.startswith(skip):
                continue
            try:
                yield decode(line, kind, f"{path}:{number}")
            except InputError:
                if line.strip() and line.endswith(b"\n"):  # a killed sweep may leave half a last line
                    raise


def read_json(path: Path, kind: type[T]) -> T:
    return decode(read_whole(path, _LARGEST_JSON_BYTES, "a stored result"), kind, str(path))


def decode(text: bytes, kind: type[T], place: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{place} is damaged, or is not part of a run folder: {error}.") from error
