"""The server: its routes, its errors, and its life from binding its ports to shutting down."""

import asyncio
import contextlib
import gc
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from batchscope.engine.iteration_log import IterationLog
from batchscope.engine.limits import RequestRefused
from batchscope.engine.server import openai_routes, triton_routes
from batchscope.engine.server.child import require_posix
from batchscope.engine.server.core_link import CoreLink
from batchscope.engine.server.http import STATE, json_response, service_of
from batchscope.engine.server.messages import Progress, Stepped
from batchscope.engine.server.service import Service, State
from batchscope.errors import InputError, ServerError
from batchscope.records.choices import LogFormat
from batchscope.records.iteration import EngineInfo
from batchscope.records.settings import EngineSettings

HOST = "127.0.0.1"
_MAX_BODY_BYTES = 16 << 20  # a 128K-token prompt takes about 1 MB
_BACKLOG = 4096  # a level's clients all connect at once


async def serve(
    settings: EngineSettings,
    port: int,
    grpc_port: int | None,
    log_path: Path | None,
    log_format: LogFormat,
    on_ready: Callable[[str, str | None, EngineInfo], None],
) -> None:
    """Serve until SIGTERM or cancellation. Raises if the core fails. Port 0 takes a free one.

    `on_ready` gets the HTTP URL and, with a `grpc_port`, the gRPC one.
    """
    require_posix()
    state = State()
    # With handler_cancellation a disconnect is noticed even while a request waits and writes nothing.
    runner = web.AppRunner(_make_app(state), handler_cancellation=True, access_log=None, shutdown_timeout=2)
    task, terminated = asyncio.current_task(), asyncio.Event()
    assert task

    def terminate() -> None:
        terminated.set()
        task.cancel()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate)
    try:
        async with contextlib.AsyncExitStack() as stack:
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            url = await _listen(runner, port)
            grpc_url = await stack.enter_async_context(_listen_grpc(state, grpc_port))
            log = stack.enter_context(IterationLog.open(log_path, log_format)) if log_path else None
            link = await stack.enter_async_context(CoreLink.start(settings))
            service = Service(link, await link.wait_ready())
            if log:
                log.begin(service.info)

            def observe(event: Progress) -> None:
                service.metrics.observe(event)
                if log and isinstance(event, Stepped):
                    log.write(event.step.iteration)

            gc.collect()
            gc.freeze()
            state.service = service
            on_ready(url, grpc_url, service.info)
            await link.deliver(observe)
    except asyncio.CancelledError:
        if not terminated.is_set():
            raise


async def _listen(runner: web.AppRunner, port: int) -> str:
    try:
        await web.TCPSite(runner, HOST, port, backlog=_BACKLOG).start()
    except OSError as error:
        raise _cannot_listen(port, "--port", error) from error
    return f"http://{HOST}:{runner.addresses[0][1]}"


@contextlib.asynccontextmanager
async def _listen_grpc(state: State, port: int | None) -> AsyncIterator[str | None]:
    if port is None:
        yield None
        return
    # The core is started by fork and exec, which gRPC's fork handlers would only disturb.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        from batchscope.engine.server import triton_grpc
    except (ImportError, RuntimeError) as error:  # tritonclient raises the second without its grpc extra
        raise InputError(
            f"Serving gRPC needs the triton extra ({error}). Run: pip install 'batchscope[triton]'"
        ) from error
    async with contextlib.AsyncExitStack() as stack:
        try:
            socket.create_server((HOST, port)).close()  # gRPC's own error does not say why a bind failed
            bound = await stack.enter_async_context(triton_grpc.listen(state, HOST, port, _MAX_BODY_BYTES))
        except OSError as error:
            raise _cannot_listen(port, "--grpc-port", error) from error
        yield f"grpc://{HOST}:{bound}"


def _cannot_listen(port: int, flag: str, error: OSError) -> InputError:
    reason = os.strerror(error.errno) if error.errno else error
    return InputError(f"Cannot listen on {HOST}:{port}: {reason}. Choose another {flag}.")


def _make_app(state: State) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json], client_max_size=_MAX_BODY_BYTES)
    app[STATE] = state
    app.add_routes([*openai_routes.routes, *triton_routes.routes])
    app.add_routes(web.get(path, _health) for path in ("/health", "/v2/health/ready"))
    app.router.add_get("/metrics", _metrics)
    return app


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestRefused as error:
        status, message = 400, str(error)
    except ServerError as error:
        status, message = 503, str(error)
    except web.HTTPClientError as error:
        status, message = error.status, f"{request.method} {request.path}: {error.text}"
    dialect = triton_routes if request.path.startswith("/v2/") else openai_routes
    service = request.app[STATE].service
    return json_response(dialect.error_body(message, status) | (service.marks if service else {}), status)


async def _health(request: web.Request) -> web.Response:
    return json_response({"status": "ok", **service_of(request).marks})


async def _metrics(request: web.Request) -> web.Response:
    body = generate_latest(service_of(request).metrics)
    return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
