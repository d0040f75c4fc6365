"""Ctrl-C, and the signals that stand for it."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]
_ECHO_S = 1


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
