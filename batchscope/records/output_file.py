"""Write a file that the user names, without harm to what is there."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from batchscope.errors import InputError

_STORED = {
    "run.json": (
        "run.json",
        "findings.json",
        "server.json",
        "levels.jsonl",
        "requests.jsonl",
        "unfinished.jsonl",
        "iterations.jsonl",
    ),
    "tune.json": ("tune.json", "result.json", "trials.jsonl", "verified.jsonl"),
}
_DRAFT_NUMBERS = itertools.count()
_HEAD_BYTES = 1 << 22


def refuse_if_stored(path: Path) -> None:
    real = Path(os.path.realpath(path))
    if any(real.name in names and real.with_name(sign).exists() for sign, names in _STORED.items()):
        raise InputError(f"{path} is part of a stored run. Choose another name.")


def refuse_if_input(path: Path, inputs: Iterable[str | Path | None]) -> None:
    for name in filter(None, inputs):
        with contextlib.suppress(OSError, ValueError):  # it may be a URL, or a hub's name
            if path.is_file() and path.samefile("/dev/stdin" if str(name) == "-" else name):
                raise InputError(f"{path} is one of the inputs. Choose another name.")


def refuse_if_foreign(path: Path, is_ours: Callable[[bytes], object]) -> None:
    """`is_ours` tells from a file's first megabytes whether it is an earlier one of what is to be written."""
    if path.is_file():
        with path.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
        if head and not is_ours(head):
            raise InputError(
                f"{path} exists, and may hold your own work. Choose another name, or pass --replace."
            )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives where to write. A file is replaced only once its successor is whole."""
    target = Path(os.path.realpath(path))
    is_replaced = path.is_file() or not path.exists()  # a pipe or a device is written to
    draft = target.with_name(f".{os.getpid()}-{next(_DRAFT_NUMBERS)}.part") if is_replaced else path
    try:
        yield draft
        if is_replaced:
            with contextlib.suppress(OSError):  # there may be none yet
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if is_replaced:
            with contextlib.suppress(OSError):
                draft.unlink()
