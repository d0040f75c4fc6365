"""Plain text for the terminal, and the signals that come from it."""

import contextlib
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]
_ECHO_S = 1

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


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C, or a signal that stands for it, takes effect when the block ends."""
    if threading.current_thread() is not threading.main_thread():  # which alone is interrupted
        yield
        return
    caught: list[FrameType | None] = []
    handler = signal.signal(signal.SIGINT, lambda _, frame: caught.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, caught[0])


def without_echoes(handler: _Handler) -> _Handler:
    """`timeout` signals a process and then its group, and people press Ctrl-C twice."""
    last_s = -math.inf

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal last_s
        if time.monotonic() - last_s > _ECHO_S:
            last_s = time.monotonic()
            handler(number, frame)

    return handle


@contextlib.contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """A `kill` or a closed terminal then ends things in order, as Ctrl-C does."""

    @without_echoes
    def interrupt(_: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)  # asyncio's cancels its task
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # only the main thread may
            for number in numbers:
                if signal.getsignal(number) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield
