"""Plain text for the terminal."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator

_LAST_WORDS_S = 2.0  # a grandchild may hold the pipe open
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a file name or a server must not be able to drive the terminal."""
    return _CONTROL.sub("?", text)


def notify(message: str) -> None:
    """Progress goes to stderr, since stdout is for results. But Jupyter paints stderr as an error."""
    print(printable(message), file=sys.stdout if _is_in_notebook() else sys.stderr, flush=True)


def _is_in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


@contextlib.contextmanager
def stderr_for_child() -> Iterator[int | None]:
    """A descriptor whose lines go where our own progress does. None where the child can inherit ours."""
    if not _is_in_notebook():
        yield None
        return
    ours, theirs = os.pipe()

    def relay() -> None:
        with os.fdopen(ours, errors="replace") as lines:
            for line in lines:
                notify(line.rstrip())

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield theirs
    finally:
        os.close(theirs)
        thread.join(_LAST_WORDS_S)
