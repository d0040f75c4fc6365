"""Process set-up that the load generator and the engine's server share."""

import asyncio
import contextlib
import gc
import signal
import sys
import threading
import time
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from batchscope.signals import without_echoes

T = TypeVar("T")

_WANTED_OPEN_FILES = 65_536
_CANCEL_WAIT_S = 30
_EPOCH_OFFSET_S = time.time() - time.perf_counter()


def now_s() -> float:
    """Unix time that never steps, so it serves both for durations and for lining up two processes."""
    return _EPOCH_OFFSET_S + time.perf_counter()


def adopt_epoch(offset_s: float) -> None:
    """Another process's `now_s` less its `perf_counter`, so that both tell the same time."""
    global _EPOCH_OFFSET_S
    _EPOCH_OFFSET_S = offset_s


@contextlib.contextmanager
def old_objects_frozen() -> Iterator[None]:
    """A full collection over everything that was imported, torch above all, would stall a timed loop."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def raise_open_files_limit() -> int | None:
    """Make room for one socket a client. Gives the limit, if there is one."""
    if sys.platform == "win32":
        return None
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return soft if soft >= 0 else None


def run_network_loop(main: Coroutine[Any, Any, T]) -> T:
    """Run `main` on the fastest loop there is. Where a loop is running already, as in Jupyter, beside it."""
    raise_open_files_limit()
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(main)
    if sys.platform == "win32":
        return asyncio.run(_deaf_to_echoes(main))
    import uvloop

    return uvloop.run(_deaf_to_echoes(main))


async def _deaf_to_echoes(main: Coroutine[Any, Any, T]) -> T:
    """asyncio answers a second interrupt by raising wherever the loop is, after which it may never end."""
    handler = signal.getsignal(signal.SIGINT)
    with contextlib.ExitStack() as stack:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, without_echoes(handler))
            )
        return await main


def _run_in_thread(main: Coroutine[Any, Any, T]) -> T:
    loop, ended = _new_loop(), threading.Event()
    task = loop.create_task(main)

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    try:
        threading.Thread(target=run).start()
        ended.wait()
    except BaseException:  # an interrupt comes to this thread, and must stop the load in the other
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(task.cancel)
        ended.wait(_CANCEL_WAIT_S)
        raise
    return task.result()


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()
