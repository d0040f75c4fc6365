"""Triton's gRPC service. Importing this needs the `triton` extra."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from batchscope import __version__
from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.server import ensemble, grpc_tensors
from batchscope.engine.server.guards import MOST_BODY_BYTES, NEEDS_KEY, Patience, TooSlow
from batchscope.engine.server.service import State
from batchscope.errors import ServerError

_GRACE_S = 0.5  # for open requests to get their errors; an idle stream would stay for ever
_MOST_OPTION = 2**31 - 1  # a C int


@contextlib.asynccontextmanager
async def listen(state: State, address: str) -> AsyncIterator[int]:
    """Gives the port that was bound."""
    idle_ms = min(math.ceil(state.access.client_timeout_s * 1e3), _MOST_OPTION)
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # or a second server would share the port, and half of the load
            ("grpc.max_receive_message_length", MOST_BODY_BYTES),
            ("grpc.max_connection_idle_ms", idle_ms),
        ]
    )
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(_Servicer(state), server)
    try:
        bound = server.add_insecure_port(address)
    except RuntimeError as error:
        raise OSError("gRPC could not bind it") from error
    await server.start()
    try:
        yield bound
    finally:
        await server.stop(_GRACE_S)


class _Servicer(service_pb2_grpc.GRPCInferenceServiceServicer):  # type: ignore[misc]
    def __init__(self, state: State) -> None:
        self._state = state

    async def ServerLive(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerReadyResponse(ready=self._state.is_ready)

    async def ModelReady(self, request: Any, context: Any) -> Any:
        await self._check_key(context)
        known = not _unknown_model(request.name, request.version)
        return service_pb2.ModelReadyResponse(ready=known and self._state.is_ready)

    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        await self._check_key(context)
        try:
            marks = self._state.ready_service().marks
        except ServerError as error:  # whether it is simulated is not known until it has loaded
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        return service_pb2.ServerMetadataResponse(name="batchscope", version=__version__, extensions=marks)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        await self._check_key(context)
        if problem := _unknown_model(request.name, request.version):
            await context.abort(grpc.StatusCode.NOT_FOUND, problem)
        return service_pb2.ModelMetadataResponse(**ensemble.metadata())

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "The model is decoupled. Use ModelStreamInfer.")

    async def ModelStreamInfer(self, requests: AsyncIterator[Any], context: Any) -> None:
        """Cancelling the call cancels each request's task, which frees its blocks."""
        await self._check_key(context)
        turn = asyncio.Lock()  # a call allows one write at a time
        patience, is_too_slow = Patience(self._state.access.client_timeout_s), False

        async def write(message: Any) -> None:
            async with turn:
                await patience.wait(context.write(message), "read its replies")

        try:
            async with asyncio.TaskGroup() as answers:
                async for request in requests:
                    async with turn:  # or a client that reads nothing could pile up refusals
                        answers.create_task(self._answer(request, write))
        except* grpc.aio.BaseError:
            pass  # the client has gone, and a write noticed first
        except* TooSlow:
            is_too_slow = True
        if is_too_slow:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The client read its replies too slowly.")

    async def _check_key(self, context: Any) -> None:
        if not self._state.access.admits(dict(context.invocation_metadata()).get("authorization", "")):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, NEEDS_KEY)

    async def _answer(self, request: Any, write: Callable[[Any], Awaitable[None]]) -> None:
        state = self._state
        try:
            if problem := _unknown_model(request.model_name, request.model_version):
                raise RequestRefused(problem)
            with state.requests.holding(1), state.body_bytes.holding(request.ByteSize()):
                service = state.ready_service()
                inputs = ensemble.parse(grpc_tensors.read_inputs(request))
                wanted = grpc_tensors.wanted_outputs(request)
                async with ensemble.infer(service, inputs) as reply:
                    async for outputs in reply:
                        message = self._message(request, final=reply.finished)
                        grpc_tensors.write_outputs(message.infer_response, outputs, wanted)
                        await write(message)
        except TooSlow:
            raise
        except (RequestRefused, ServerError) as error:
            message = self._message(request, final=True)
            message.error_message = str(error)
            await write(message)

    def _message(self, request: Any, *, final: bool) -> Any:
        message = service_pb2.ModelStreamInferResponse()
        response = message.infer_response
        response.model_name, response.model_version, response.id = ensemble.NAME, ensemble.VERSION, request.id
        response.parameters["triton_final_response"].bool_param = final
        for mark in self._state.service.marks if self._state.service else ():
            response.parameters[mark].bool_param = True
        return message


def _unknown_model(name: str, version: str) -> str | None:
    if name != ensemble.NAME:
        return f"Unknown model {name!r}. This engine serves {ensemble.NAME!r}."
    if version not in ("", ensemble.VERSION):
        return f"Unknown version {version!r} of {name!r}. This engine serves version {ensemble.VERSION}."
    return None
