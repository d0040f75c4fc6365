"""A clock for a test and the processes that it starts, such as Locust's.

It ticks only while all of them sleep. However long the machine holds one up, that shows as a tick at most.
"""

import asyncio
import contextlib
import mmap
import os
import tempfile
import threading
import time
import types
from pathlib import Path

import pytest

from batchscope import runtime
from tests.support.shared_clock.sitecustomize import FOLDER_VARIABLE, reader_of

_TICK_S = 0.0025


class SharedClock:
    def __init__(self, folder, cell):
        self._folder, self._cell = folder, cell
        self._sleepers = {}
        self.stopped = False

    async def sleep(self, seconds):
        woken = asyncio.Event()
        self._sleepers[woken] = self._cell[0] + seconds - _TICK_S / 2, asyncio.get_running_loop()
        try:
            await woken.wait()
        finally:
            del self._sleepers[woken]

    def keep_time(self):
        while not self.stopped:
            time.sleep(_TICK_S)
            threads = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
            if any(map(_is_busy, (*threads, *(path.name for path in (self._folder / "pids").iterdir())))):
                continue
            self._cell[0] += _TICK_S
            for woken, (due_s, loop) in self._sleepers.copy().items():
                if due_s <= self._cell[0]:
                    with contextlib.suppress(RuntimeError):  # the loop has just closed
                        loop.call_soon_threadsafe(woken.set)


def _is_busy(task_id):
    try:
        state = Path(f"/proc/{task_id}/task/{task_id}/stat").read_bytes().rpartition(b") ")[2][:1]
    except OSError:
        return False
    return state in (b"R", b"D", b"T")


@contextlib.contextmanager
def shared_time():
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        (folder / "pids").mkdir()
        (folder / "time").write_bytes(bytes(8))
        with (folder / "time").open("r+b") as file:
            cell = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        cell[0] = time.perf_counter()
        patch.setenv(FOLDER_VARIABLE, name)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setattr(runtime, "time", types.SimpleNamespace(perf_counter=reader_of(folder)))
        patch.setattr(time, "process_time", float)
        clock = SharedClock(folder, cell)
        keeper = threading.Thread(target=clock.keep_time)
        keeper.start()
        try:
            yield clock
        finally:
            clock.stopped = True
            keeper.join()
