"""Write a file that the user names, without harm to what is there."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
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


def refuse_if_stored(path: Path) -> None:
    real = Path(os.path.realpath(path))
    if any(real.name in names and real.with_name(sign).exists() for sign, names in _STORED.items()):
        raise InputError(f"{path} is part of a stored run. Choose another name.")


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
