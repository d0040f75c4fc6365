"""Stop a launched server with all its workers.

Run as a child, with the group's id, it does so when its parent is killed: the server cannot watch for that.
"""

import contextlib
import os
import signal
import sys
import time

import psutil

GRACE_S = 30.0
_POLL_S = 0.05


def stop(group: int) -> None:
    try:
        _signal_until_gone(group, signal.SIGTERM)
    finally:  # a second Ctrl-C ends the wait, not the clean-up
        _signal_until_gone(group, signal.SIGKILL)


def _signal_until_gone(group: int, number: signal.Signals) -> None:
    deadline_s = time.monotonic() + GRACE_S
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
    while time.monotonic() < deadline_s and _has_members(group):
        time.sleep(_POLL_S)


def _has_members(group: int) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            # A container may have nothing to reap orphans.
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


if __name__ == "__main__":
    sys.stdin.read()  # the system closes it however the parent ends
    stop(int(sys.argv[1]))
