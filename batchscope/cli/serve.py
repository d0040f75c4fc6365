"""diagnose serve"""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import ENGINE_FLAGS, takes_flags
from batchscope.errors import InputError
from batchscope.records.access import Access
from batchscope.records.choices import LogFormat
from batchscope.terminal import notify


@takes_flags("engine_flags", ENGINE_FLAGS)
def serve(
    *,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is all.")] = Access.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Also serve Triton's gRPC API; 0 takes a free port.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="BATCHSCOPE_API_KEY", metavar="KEY", help="Serve only those who send this key."),
    ] = None,
    max_open_requests: Annotated[
        int, typer.Option(min=1, help="Answer 429 to any more.")
    ] = Access.max_open_requests,
    client_timeout: Annotated[
        float, typer.Option(help="Seconds that a client may idle, take to send, or lag in reading.")
    ] = Access.client_timeout_s,
    iteration_log: Annotated[
        Path | None, typer.Option(help="Append a line for each step to this file.")
    ] = None,
    iteration_log_format: Annotated[
        LogFormat, typer.Option(help="Our JSON, or Triton's line.")
    ] = LogFormat.JSONL,
    engine_flags: dict[str, Any],
) -> None:
    """Run the built-in engine behind OpenAI's and Triton's routes.

    Example: diagnose serve --port 8000 --iteration-log steps.jsonl
    """
    from batchscope.engine.server import app
    from batchscope.loadgen.address import is_loopback
    from batchscope.records.iteration import EngineInfo
    from batchscope.records.output_file import refuse_if_input, refuse_if_stored
    from batchscope.records.settings import EngineSettings
    from batchscope.runtime import run_network_loop
    from batchscope.workflows.scenario import with_flags

    if iteration_log is None and iteration_log_format is not LogFormat.JSONL:
        raise InputError("--iteration-log-format needs --iteration-log FILE.")
    settings = with_flags(EngineSettings(), engine_flags)
    if iteration_log:
        refuse_if_stored(iteration_log)
        refuse_if_input(iteration_log, settings.files)
    if api_key is not None and not api_key.strip():
        raise InputError("--api-key is empty. Leave it out to serve without a key.")
    if not host.strip():  # which would listen on every address
        raise InputError("--host is empty. Give an address, such as 127.0.0.1.")
    if not client_timeout > 0:
        raise InputError("--client-timeout must be above 0.")
    access = Access(
        host=host.strip("[]"),
        port=port,
        grpc_port=grpc_port,
        api_key=api_key,
        max_open_requests=max_open_requests,
        client_timeout_s=min(client_timeout, 1e9),
    )

    def on_ready(url: str, grpc_url: str | None, info: EngineInfo) -> None:
        also = f" and {grpc_url}" if grpc_url else ""
        if api_key:
            notify("Requests need the API key.")
        elif not is_loopback(access.host):
            notify("warning: anyone who can reach this address can use the engine. --api-key asks for a key.")
        notify(f"Serving {info.model} on {info.device_name} at {url}{also}")

    run_network_loop(app.serve(settings, access, iteration_log, iteration_log_format, on_ready))
