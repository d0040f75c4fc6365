"""Triton's HTTP generate routes."""

from typing import Any

from aiohttp import web

from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.server import ensemble
from batchscope.engine.server.http import (
    event,
    json_response,
    read_body,
    send_reply,
    service_of,
    stream_events,
)

routes = web.RouteTableDef()

_MODEL = f"/v2/models/{ensemble.NAME}"
_VERB = "/{verb:generate|generate_stream}"


def error_body(message: str, status: int) -> dict[str, object]:
    return {"error": message}


@routes.get(_MODEL)
async def metadata(request: web.Request) -> web.Response:
    return json_response(ensemble.metadata() | service_of(request).marks)


@routes.post(_MODEL + _VERB)
@routes.post(f"{_MODEL}/versions/{ensemble.VERSION}{_VERB}")
async def generate(request: web.Request) -> web.StreamResponse:
    async with read_body(request, dict[str, Any]) as body:
        return await _answer(request, body)


async def _answer(request: web.Request, body: dict[str, Any]) -> web.StreamResponse:
    service = service_of(request)
    if isinstance(body.get("parameters"), dict):  # Triton takes inputs here as well as at the top level
        body = body.pop("parameters") | body
    inputs = ensemble.parse(body)
    as_events = request.match_info["verb"] == "generate_stream"
    if inputs.stream and not as_events:
        raise RequestRefused("generate gives one response. Use generate_stream with stream.")
    envelope = {"model_name": ensemble.NAME, "model_version": ensemble.VERSION, **service.marks}
    async with ensemble.infer(service, inputs) as reply:
        if as_events:
            events = (event(envelope | outputs) async for outputs in reply)
            return await stream_events(request, events, error_body)
        return await send_reply(request, envelope | await anext(reply))
