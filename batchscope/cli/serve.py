"""diagnose serve"""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import ENGINE_FLAGS, takes_flags
from batchscope.errors import InputError
from batchscope.records.choices import LogFormat
from batchscope.terminal import notify


@takes_flags("engine_flags", ENGINE_FLAGS)
def serve(
    *,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1; 0 takes a free one.")] = 8000,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Also serve Triton's gRPC API; 0 takes a free port.")
    ] = None,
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
    from batchscope.records.iteration import EngineInfo
    from batchscope.records.settings import EngineSettings
    from batchscope.runtime import run_network_loop
    from batchscope.workflows.scenario import with_flags

    if iteration_log is None and iteration_log_format is not LogFormat.JSONL:
        raise InputError("--iteration-log-format needs --iteration-log FILE.")

    def on_ready(url: str, grpc_url: str | None, info: EngineInfo) -> None:
        also = f" and {grpc_url}" if grpc_url else ""
        notify(f"Serving {info.model} on {info.device_name} at {url}{also}")

    settings = with_flags(EngineSettings(), engine_flags)
    run_network_loop(app.serve(settings, port, grpc_port, iteration_log, iteration_log_format, on_ready))
