"""Run the server in a child process, so that it never shares an event loop with the load on it."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from batchscope.children import exit_with_parent, require_posix, run_child
from batchscope.errors import BatchscopeError, InputError, ServerError
from batchscope.records.access import Access
from batchscope.records.choices import LogFormat
from batchscope.records.iteration import EngineInfo
from batchscope.records.settings import EngineSettings
from batchscope.runtime import run_network_loop
from batchscope.terminal import notify, stderr_for_child

_GRPC = "grpc"


class Addresses(msgspec.Struct, frozen=True):
    url: str
    grpc_url: str | None = None


class _Report(msgspec.Struct):
    """The one line that the child prints."""

    addresses: Addresses | None = None
    error: str = ""
    bad_input: bool = False


@contextlib.contextmanager
def spawn_server(settings: EngineSettings, log_path: Path, *, grpc: bool = False) -> Iterator[Addresses]:
    """Gives the addresses of a ready server on free ports.

    It blocks while the model loads. Enter it outside an asyncio loop, which would hold Ctrl-C back till then.
    """
    require_posix()
    arguments = [msgspec.json.encode(settings).decode(), str(log_path), *([_GRPC] if grpc else [])]
    with stderr_for_child() as stderr, run_child(__name__, *arguments, stderr=stderr) as child:
        assert child.stdout
        line = child.stdout.readline()
        if not line:
            raise ServerError(f"The engine exited with status {child.wait()} before it was ready.")
        report = msgspec.json.decode(line, type=_Report)
        if report.addresses is None:
            raise (InputError if report.bad_input else ServerError)(report.error)
        yield report.addresses


def _main(settings_json: str, log_path: str, *options: str) -> None:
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

    def on_ready(url: str, grpc_url: str | None, _: EngineInfo) -> None:
        report(_Report(Addresses(url, grpc_url)))

    settings = msgspec.json.decode(settings_json, type=EngineSettings)
    access = Access(grpc_port=0 if _GRPC in options else None)
    try:
        run_network_loop(serve(settings, access, Path(log_path), LogFormat.JSONL, on_ready))
    except BatchscopeError as error:
        report(_Report(error=str(error), bad_input=isinstance(error, InputError)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
