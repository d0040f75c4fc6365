"""Send one request and wait for its reply, in a Locust worker."""

import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import gevent

from batchscope.loadgen.drivers.deadlines import Cancel, Deadlines
from batchscope.loadgen.drivers.requester import IDLE_S, Requester
from batchscope.loadgen.protocols.base import Job, Reply
from batchscope.loadgen.protocols.http import Response
from batchscope.runtime import now_s

_READ_BYTES = 1 << 16


def _bounded(deadlines: Deadlines) -> AbstractContextManager[None]:
    waiter = gevent.getcurrent()

    def call_later(delay_s: float, call: Callable[[], None]) -> Cancel:
        timer = gevent.get_hub().loop.timer(delay_s)
        timer.start(call, update=True)
        return lambda: timer.close()

    return deadlines.watching(call_later, lambda: waiter.throw(TimeoutError()))


@dataclass
class _Connection:
    socket: socket.socket
    connect_s: float
    idle_since_s: float = 0.0
    reply_bytes: int = 0  # of the last

    def exchange(self, request: bytes, response: Response) -> Response:
        self.reply_bytes = 0
        try:
            self.socket.sendall(request)
            while data := self.socket.recv(_READ_BYTES):
                self.reply_bytes += len(data)
                if response.feed(data):
                    return response
            response.feed_end()
        except ConnectionError:
            response.keep_alive = False
        finally:
            response.release()
            if not (response.is_whole and response.keep_alive):
                self.socket.close()
        return response


class HttpTransport:
    def __init__(self, requester: Requester) -> None:
        self._requester = requester
        self._idle: list[_Connection] = []

    def send(self, job: Job) -> tuple[Reply, float, int]:
        """The reply, when it ended, and its bytes."""
        requester, resent = self._requester, False
        request, sent_s = requester.http_request(job), now_s()
        try:
            with _bounded(requester.deadlines):
                if connection := self._take():
                    written_s = now_s()
                    response = connection.exchange(request, requester.response_to(job, request))
                    resent = requester.was_closing(response, written_s, connection.connect_s)
                if connection is None or resent:
                    connection = self._connect()
                    response = connection.exchange(request, requester.response_to(job, request))
        except OSError as error:
            return requester.unanswered(error, sent_s), now_s(), 0
        end_s = connection.idle_since_s = now_s()
        if requester.reuses_connections and connection.socket.fileno() >= 0:
            self._idle.append(connection)
        else:
            connection.socket.close()
        return requester.read(response, resent=resent), end_s, connection.reply_bytes

    def close(self) -> None:
        while self._idle:
            self._idle.pop().socket.close()

    def _take(self) -> _Connection | None:
        if self._idle and now_s() - self._idle[-1].idle_since_s >= IDLE_S:
            self.close()  # the others are older still
        return self._idle.pop() if self._idle else None

    def _connect(self) -> _Connection:
        address, start_s = self._requester.address, now_s()
        stream = socket.create_connection((address.host, address.port))
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if address.tls:
            stream = address.tls.wrap_socket(stream, server_hostname=address.host)
        return _Connection(stream, now_s() - start_s)


class GrpcTransport:
    def __init__(self, requester: Requester) -> None:
        from grpc.experimental.gevent import init_gevent

        from batchscope.loadgen.grpc_channel import metadata_of, open_channel

        init_gevent()
        self._requester, self._metadata = requester, metadata_of(requester.address)
        self._channel, self._stub = open_channel(requester.address)

    def send(self, job: Job) -> tuple[Reply, float, int]:
        import grpc

        requester, sent_s, size = self._requester, now_s(), 0
        stream = requester.grpc_stream(job)
        call = self._stub.ModelStreamInfer(iter([stream.request]), metadata=self._metadata)
        try:
            with _bounded(requester.deadlines):
                for response in call:
                    size += response.ByteSize()
                    if stream.feed(response):
                        break
        except grpc.RpcError as error:
            return stream.failure_of(error), now_s(), 0
        except TimeoutError as error:
            return requester.unanswered(error, sent_s), now_s(), 0
        finally:
            call.cancel()
        end_s = now_s()
        return stream.decode(), end_s, size

    def close(self) -> None:
        self._channel.close()
