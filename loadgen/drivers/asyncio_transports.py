"""Send one request and wait for its reply, on asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from batchscope.loadgen.drivers.deadlines import Deadlines
from batchscope.loadgen.drivers.requester import IDLE_S, Requester
from batchscope.loadgen.protocols.base import Job, Reply
from batchscope.loadgen.protocols.http import Response
from batchscope.runtime import now_s

_CONNECTING_AT_ONCE = 64  # more would overflow a small listen queue, and cost a second each


@contextlib.asynccontextmanager
async def _bounded(deadlines: Deadlines) -> AsyncIterator[None]:
    call_later = asyncio.get_running_loop().call_later
    async with asyncio.timeout(None) as timeout:
        with deadlines.watching(lambda *call: call_later(*call).cancel, lambda: timeout.reschedule(0)):
            yield


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.is_open = True
        self.idle_since_s = self.connect_s = 0.0
        self._response: Response | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        if self._response is None:
            self.close()
        elif self._response.feed(data):
            self._end()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        if self._response:
            self._response.feed_end()
            self._end()

    async def exchange(self, request: bytes, response: Response) -> Response:
        self._response = response
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            if self.is_open and not self.transport.is_closing():
                self.transport.write(request)
                await self._ended
        finally:
            self._response = None
            response.release()
            if not (response.is_whole and response.keep_alive):
                self.close()
        return response

    def close(self) -> None:
        self.is_open = False
        self.transport.abort()

    def _end(self) -> None:
        self._response = None
        if not self._ended.done():
            self._ended.set_result(None)


class HttpTransport:
    def __init__(self, requester: Requester) -> None:
        self._requester = requester
        self._idle: list[_Connection] = []

    async def prepare(self, connections: int) -> None:
        """Connect ahead, so that first requests are timed as later ones are."""
        wanted = iter(range(connections))

        async def connect() -> None:
            for _ in wanted:
                self._keep(await self._connect())

        with contextlib.suppress(OSError):  # a request will meet the same error, and be counted
            async with asyncio.timeout(IDLE_S):
                await asyncio.gather(*(connect() for _ in range(_CONNECTING_AT_ONCE)), return_exceptions=True)
        for connection in self._idle:
            connection.idle_since_s = now_s()

    async def send(self, job: Job) -> tuple[Reply, float]:
        """The reply, and when it ended."""
        requester, resent = self._requester, False
        request, sent_s = requester.http_request(job), now_s()
        try:
            async with _bounded(requester.deadlines):
                if connection := self._take():
                    written_s = now_s()
                    response = await connection.exchange(request, requester.response_to(job, request))
                    resent = requester.was_closing(response, written_s, connection.connect_s)
                if connection is None or resent:
                    connection = await self._connect()
                    response = await connection.exchange(request, requester.response_to(job, request))
        except OSError as error:
            return requester.unanswered(error, sent_s), now_s()
        end_s = now_s()
        if requester.reuses_connections:
            self._keep(connection)
        else:
            connection.close()
        return requester.read(response, resent=resent), end_s

    async def close(self) -> None:
        for connection in self._idle:
            connection.close()

    def _take(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.is_open and now_s() - connection.idle_since_s < IDLE_S:
                return connection
            connection.close()
        return None

    def _keep(self, connection: _Connection) -> None:
        if connection.is_open:
            connection.idle_since_s = now_s()
            self._idle.append(connection)

    async def _connect(self) -> _Connection:
        address, start_s = self._requester.address, now_s()
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(_Connection, address.host, address.port, ssl=address.tls)
        connection.connect_s = now_s() - start_s
        return connection


class GrpcTransport:
    def __init__(self, requester: Requester) -> None:
        import grpc

        from batchscope.loadgen.grpc_channel import metadata_of, open_channel

        self._requester, self._metadata = requester, metadata_of(requester.address)
        self._channel, self._stub = open_channel(requester.address, grpc.aio)

    async def prepare(self, connections: int) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._channel.channel_ready(), IDLE_S)

    async def send(self, job: Job) -> tuple[Reply, float]:
        import grpc

        requester, sent_s = self._requester, now_s()
        stream = requester.grpc_stream(job)
        call = self._stub.ModelStreamInfer(iter([stream.request]), metadata=self._metadata)
        try:
            async with _bounded(requester.deadlines):
                async for response in call:
                    if stream.feed(response):
                        break
        except grpc.RpcError as error:
            return stream.failure_of(error), now_s()
        except TimeoutError as error:
            return requester.unanswered(error, sent_s), now_s()
        finally:
            call.cancel()
        end_s = now_s()
        return stream.decode(), end_s

    async def close(self) -> None:
        await self._channel.close()
