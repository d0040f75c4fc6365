"""What the routes share: reading bodies, and writing JSON and event streams."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.server.guards import Patience, TooSlow, check_body_size, check_json_shape
from batchscope.engine.server.service import Service, State
from batchscope.errors import ServerError

T = TypeVar("T")

STATE = web.AppKey("state", State)
_BAD_BODY = (
    msgspec.DecodeError,
    UnicodeDecodeError,
    web.RequestPayloadError,
    HttpProcessingError,
    ConnectionError,
)
_UNSENT_BYTES = 1 << 13  # under the transport's low-water mark


def service_of(request: web.Request) -> Service:
    return request.app[STATE].ready_service()


@contextlib.asynccontextmanager
async def read_body(request: web.Request, kind: type[T]) -> AsyncIterator[T]:
    """The request counts against the server's limits until the block ends."""
    state, context_tokens = request.app[STATE], service_of(request).info.max_seq_len
    body, held_bytes = bytearray(), 0

    async def read() -> None:
        nonlocal held_bytes
        async for part in request.content.iter_any():  # unpacked, if it came compressed
            check_body_size(held_bytes + len(part))
            state.body_bytes.take(len(part))
            held_bytes += len(part)
            body.extend(part)

    check_body_size(request.content_length or 0)
    with state.requests.holding(1):
        try:
            try:
                await _patience(request).wait(read(), "send its request")
                check_json_shape(body, context_tokens)
                value = msgspec.json.decode(body, type=kind)
            except _BAD_BODY as error:
                raise RequestRefused(f"Bad request body: {' '.join(str(error).split())}") from error
            body.clear()
            yield value
        finally:
            state.body_bytes.used -= held_bytes


async def send_reply(request: web.Request, body: object) -> web.Response:
    """Sent here, and not after the handler, so that a client that does not read is timed and counted."""
    response, transport = json_response(body), request.transport
    try:
        await response.prepare(request)
        await _patience(request).wait(response.write_eof(), "read its reply")
    except (ConnectionError, TooSlow):
        if transport:
            transport.abort()
    return response


def _patience(request: web.Request) -> Patience:
    return Patience(request.app[STATE].access.client_timeout_s)


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


async def stream_events(
    request: web.Request, events: AsyncIterator[bytes], error_body: Callable[[str, int], object]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    patience, transport = _patience(request), request.transport
    if transport is None:
        return response
    try:
        await response.prepare(request)
        try:
            async for data in events:
                if transport.get_write_buffer_size() + len(data) < _UNSENT_BYTES:
                    await response.write(data)  # it cannot wait, and a timer for each token would be dear
                else:
                    await patience.wait(response.write(data), "read its reply")
        except ServerError as error:  # too late for a status code
            await patience.wait(response.write(event(error_body(str(error), 503))), "read its reply")
        await patience.wait(response.write_eof(), "read its reply")
    except (ConnectionError, TooSlow):
        transport.abort()
    return response
