"""Puts a new Python process on the shared clock. It imports nothing that gevent will want to patch."""

import mmap
import os
import time
from pathlib import Path

FOLDER_VARIABLE = "TESTS_SHARED_CLOCK"


def reader_of(folder):
    with (folder / "time").open("rb") as file:
        cell = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).cast("d")
    last_s = 0.0

    def read():
        nonlocal last_s
        last_s = max(cell[0], last_s + 1e-6)  # so that nothing is instant
        return last_s

    return read


def _join(folder):
    def enrol():
        (folder / "pids" / str(os.getpid())).touch()

    enrol()
    os.register_at_fork(after_in_child=enrol)
    time.perf_counter, time.process_time = reader_of(folder), float


if __name__ == "sitecustomize":
    _join(Path(os.environ[FOLDER_VARIABLE]))
