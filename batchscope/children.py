"""Start a Python child process that cannot outlive its parent."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from batchscope.errors import InputError

_GRACE_S = 10.0
_TIES: dict[str, Any] = {
    "stdin": subprocess.PIPE,  # see exit_with_parent
    "start_new_session": True,  # Ctrl-C reaches the parent alone, which then stops things in order
}


def require_posix(what: str = "The built-in engine") -> None:
    if os.name != "posix":
        raise InputError(f"{what} needs Linux or macOS. On Windows, use WSL.")


@contextlib.contextmanager
def run_child(module: str, *arguments: str, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """For a parent with no asyncio loop. The child's stdout is a pipe."""
    with subprocess.Popen(_command(module, arguments), stdout=subprocess.PIPE, **_TIES, **options) as child:
        try:
            yield child
        finally:
            child.terminate()
            try:
                child.wait(_GRACE_S)
            except subprocess.TimeoutExpired:
                pass
            finally:
                _kill_group(child.pid)


async def start_child(module: str, *arguments: str, **options: Any) -> asyncio.subprocess.Process:
    program, *rest = _command(module, arguments)
    return await asyncio.create_subprocess_exec(program, *rest, **_TIES, **options)


async def stop_child(child: asyncio.subprocess.Process) -> None:
    try:
        with contextlib.suppress(ProcessLookupError):
            child.terminate()
        await asyncio.wait_for(child.wait(), _GRACE_S)
    except TimeoutError:
        child.kill()
        await child.wait()
    finally:
        _kill_group(child.pid)
        assert child.stdin
        child.stdin.close()


def exit_with_parent() -> None:
    """The parent holds our stdin open, and the system closes it however the parent ends."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        end_own_group()

    threading.Thread(target=watch, daemon=True).start()


def end_own_group() -> None:
    """With whatever this child has started, such as a kernel's compiler."""
    if os.getpgrp() == os.getpid():
        _kill_group(os.getpid())
    os._exit(1)


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _command(module: str, arguments: tuple[str, ...]) -> list[str]:
    # -P: a user's own random.py must not shadow the standard library.
    return [sys.executable, "-P", "-m", module, *arguments]
