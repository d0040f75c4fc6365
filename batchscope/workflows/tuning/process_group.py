"""Run a server in a process group of its own, and stop it with all its workers.

Run as a child, with a group's id, this stops it when its parent is killed: a server cannot watch for that.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import psutil

from batchscope.children import run_child
from batchscope.errors import InputError
from batchscope.signals import interrupts_deferred, termination_as_interrupt

GRACE_S = 30.0
_POLL_S = 0.05


@contextlib.contextmanager
def running(words: list[str], output: int, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Ctrl-C reaches us, and not the group."""
    with termination_as_interrupt(), contextlib.ExitStack() as stack:
        with interrupts_deferred():  # until the server is sure to be stopped
            try:
                server = subprocess.Popen(
                    words,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    **options,
                )
            except OSError as error:
                raise InputError(f"--launch cannot run {words[0]}: {error.strerror}.") from error
            stack.enter_context(run_child(__name__, str(server.pid)))
            stack.callback(server.poll)
            stack.callback(stop, server.pid)
        yield server


def stop(group: int) -> None:
    try:
        _signal_until_gone(group, signal.SIGTERM)
    finally:  # a second Ctrl-C ends the wait, not the clean-up
        _signal_until_gone(group, signal.SIGKILL)


def _signal_until_gone(group: int, number: signal.Signals) -> None:
    deadline_s = time.monotonic() + GRACE_S
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
    while time.monotonic() < deadline_s and any(members(group)):
        time.sleep(_POLL_S)


def members(group: int) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            # A container may have nothing to reap orphans.
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                yield process


if __name__ == "__main__":
    sys.stdin.read()  # the system closes it however the parent ends
    stop(int(sys.argv[1]))
