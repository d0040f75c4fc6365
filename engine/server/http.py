"""What the routes share: reading bodies, and writing JSON and event streams."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgspec
from aiohttp import web

from batchscope.engine.limits import RequestRefused
from batchscope.engine.server.service import Service, State
from batchscope.errors import ServerError

T = TypeVar("T")


STATE = web.AppKey("state", State)


def service_of(request: web.Request) -> Service:
    return request.app[STATE].ready_service()


async def read_body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, web.RequestPayloadError) as error:
        raise RequestRefused(f"Bad request body: {error}") from error


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


async def stream_events(
    request: web.Request, events: AsyncIterator[bytes], error_body: Callable[[str, int], object]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with contextlib.suppress(ConnectionError):  # the client has gone
        await response.prepare(request)
        try:
            async for data in events:
                await response.write(data)
        except ServerError as error:  # too late for a status code
            await response.write(event(error_body(str(error), 503)))
        await response.write_eof()
    return response
