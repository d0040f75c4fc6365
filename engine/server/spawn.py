"""Run the server in a child process, so that it never shares an event loop with the load on it."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from batchscope.engine.server.child import exit_with_parent, require_posix, start_child, stop_child
from batchscope.errors import BatchscopeError, InputError, ServerError
from batchscope.records.choices import LogFormat
from batchscope.records.settings import EngineSettings
from batchscope.runtime import run_network_loop
from batchscope.terminal import notify


class _Report(msgspec.Struct):
    """The one line that the child prints."""

    url: str | None = None
    error: str = ""
    bad_input: bool = False


@contextlib.asynccontextmanager
async def spawn_server(settings: EngineSettings, log_path: Path) -> AsyncIterator[str]:
    """Gives the URL of a ready server on a free port."""
    require_posix()
    child = await start_child(
        __name__, msgspec.json.encode(settings).decode(), str(log_path), stdout=asyncio.subprocess.PIPE
    )
    try:
        assert child.stdout
        line = await child.stdout.readline()
        if not line:
            raise ServerError(f"The engine exited with status {await child.wait()} before it was ready.")
        report = msgspec.json.decode(line, type=_Report)
        if report.url is None:
            raise (InputError if report.bad_input else ServerError)(report.error)
        yield report.url
    finally:
        await stop_child(child)


def _main(settings_json: str, log_path: str) -> None:
    from batchscope.engine.server.app import serve

    exit_with_parent()
    reported = False

    def report(line: _Report) -> None:
        nonlocal reported
        if reported:  # the parent has stopped reading
            notify(line.error)
        else:
            print(msgspec.json.encode(line).decode(), flush=True)
        reported = True

    settings = msgspec.json.decode(settings_json, type=EngineSettings)
    try:
        run_network_loop(
            serve(settings, 0, Path(log_path), LogFormat.JSONL, lambda url, _: report(_Report(url)))
        )
    except BatchscopeError as error:
        report(_Report(error=str(error), bad_input=isinstance(error, InputError)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
