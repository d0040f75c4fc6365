"""Start a Python child process that cannot outlive its parent."""

import asyncio
import contextlib
import os
import sys
import threading
from typing import Any

from batchscope.errors import InputError

_GRACE_S = 10.0


def require_posix() -> None:
    if os.name != "posix":
        raise InputError("The built-in engine needs Linux or macOS. On Windows, use WSL.")


async def start_child(module: str, *arguments: str, **options: Any) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",  # a user's own random.py must not shadow the standard library
        "-m",
        module,
        *arguments,
        stdin=asyncio.subprocess.PIPE,
        start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops things in order
        **options,
    )


async def stop_child(child: asyncio.subprocess.Process) -> None:
    try:
        with contextlib.suppress(ProcessLookupError):
            child.terminate()
        await asyncio.wait_for(child.wait(), _GRACE_S)
    except TimeoutError:
        child.kill()
        await child.wait()
    finally:
        assert child.stdin
        child.stdin.close()


def exit_with_parent() -> None:
    """The parent holds our stdin open, and the system closes it however the parent ends."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
