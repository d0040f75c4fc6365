"""The server: its routes, its errors, and its life from binding its ports to shutting down."""

import asyncio
import contextlib
import errno
import gc
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from batchscope.children import require_posix
from batchscope.engine.iteration_log import IterationLog
from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.server import openai_routes, triton_routes
from batchscope.engine.server.core_link import CoreLink
from batchscope.engine.server.guards import NEEDS_KEY
from batchscope.engine.server.http import STATE, json_response, service_of
from batchscope.engine.server.messages import Progress, Stepped
from batchscope.engine.server.service import Service, State
from batchscope.errors import InputError, ServerError
from batchscope.extras import install_command
from batchscope.records.access import Access
from batchscope.records.choices import LogFormat
from batchscope.records.iteration import EngineInfo
from batchscope.records.settings import EngineSettings
from batchscope.terminal import printable

_HEALTH_PATHS = ("/health", "/v2/health/ready")  # they need no key
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_BACKLOG = 4096  # a level's clients all connect at once


async def serve(
    settings: EngineSettings,
    access: Access,
    log_path: Path | None,
    log_format: LogFormat,
    on_ready: Callable[[str, str | None, EngineInfo], None],
) -> None:
    """Serve until SIGTERM or cancellation. Raises if the core fails.

    `on_ready` gets the HTTP URL and, with a `grpc_port`, the gRPC one.
    """
    require_posix()
    state = State(access)
    # With handler_cancellation a disconnect is noticed even while a request waits and writes nothing.
    runner = web.AppRunner(
        _make_app(state), handler_cancellation=True, access_log=None, logger=_logger(), shutdown_timeout=2
    )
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
            assert runner.server
            await stack.enter_async_context(state.idle.closing(runner.server))
            url = await _listen(runner, access)
            grpc_url = await stack.enter_async_context(_listen_grpc(state))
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


async def _listen(runner: web.AppRunner, access: Access) -> str:
    try:
        await web.SockSite(runner, _bind(access.host, access.port), backlog=_BACKLOG).start()
    except OSError as error:
        raise _cannot_listen(access.host, access.port, "--port", error) from error
    return f"http://{_netloc(access.host, runner.addresses[0][1])}"


@contextlib.asynccontextmanager
async def _listen_grpc(state: State) -> AsyncIterator[str | None]:
    host, port = state.access.host, state.access.grpc_port
    if port is None:
        yield None
        return
    # The core is started by fork and exec, which gRPC's fork handlers would only disturb.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        from batchscope.engine.server import triton_grpc
    except (ImportError, RuntimeError) as error:  # tritonclient raises the second without its grpc extra
        raise InputError(
            f"Serving gRPC needs the triton extra ({error}). Run: {install_command('triton')}"
        ) from error
    async with contextlib.AsyncExitStack() as stack:
        try:
            _bind(host, port).close()  # gRPC's own error does not say why a bind failed
            bound = await stack.enter_async_context(triton_grpc.listen(state, _netloc(host, port)))
        except OSError as error:
            raise _cannot_listen(host, port, "--grpc-port", error) from error
        yield f"grpc://{_netloc(host, bound)}"


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (TypeError, UnicodeError) as error:
        raise OSError("that is no host name") from error


def _netloc(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _cannot_listen(host: str, port: int, flag: str, error: OSError) -> InputError:
    reason = (error.strerror or str(error)).partition(" (while")[0]
    flag = flag if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
    return InputError(f"Cannot listen on {_netloc(host, port)}: {reason}. Choose another {flag}.")


def _logger() -> logging.Logger:
    """aiohttp would log a traceback, with the client's bytes, for each request that is not HTTP."""
    logger, clients_faults = logging.getLogger(__name__), (HttpProcessingError, web.RequestPayloadError)
    logger.addFilter(lambda entry: not (entry.exc_info and isinstance(entry.exc_info[1], clients_faults)))
    return logger


def _make_app(state: State) -> web.Application:
    app = web.Application(middlewares=[_guarded])
    app[STATE] = state
    app.add_routes([*openai_routes.routes, *triton_routes.routes])
    app.add_routes(web.get(path, _health) for path in _HEALTH_PATHS)
    app.router.add_get("/metrics", _metrics)
    return app


@web.middleware
async def _guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
    state = request.app[STATE]
    try:
        if not (
            request.path in _HEALTH_PATHS or state.access.admits(request.headers.get("Authorization", ""))
        ):
            return _error(request, 401, NEEDS_KEY)
        with state.idle.in_use(request):
            return await handler(request)
    except RequestRefused as error:
        return _error(request, error.status, str(error))
    except ServerError as error:
        return _error(request, 503, str(error))
    except web.HTTPClientError as error:
        return _error(request, error.status, f"{request.method} {request.path}: {error.text}")


def _error(request: web.Request, status: int, message: str) -> web.Response:
    dialect = triton_routes if request.path.startswith("/v2/") else openai_routes
    service = request.app[STATE].service
    body = dialect.error_body(printable(message), status) | (service.marks if service else {})
    response = json_response(body, status)
    response.headers.update(_ERROR_HEADERS.get(status, {}))
    if not request.content.is_eof():  # the rest of its body is not wanted
        response.force_close()
    return response


async def _health(request: web.Request) -> web.Response:
    return json_response({"status": "ok", **service_of(request).marks})


async def _metrics(request: web.Request) -> web.Response:
    body = generate_latest(service_of(request).metrics)
    return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
