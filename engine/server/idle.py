"""Close connections that ask for nothing, so that they cannot use up the server's file descriptors."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Iterator

from aiohttp import web

from batchscope.runtime import now_s

_CHECKS_PER_TIMEOUT = 4


class IdleConnections:
    """aiohttp's own timer starts only after a first reply, and so misses a request that never comes."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._since_s: dict[object, float] = {}

    @contextlib.contextmanager
    def in_use(self, request: web.Request) -> Iterator[None]:
        self._since_s[request.protocol] = math.inf
        try:
            yield
        finally:
            self._since_s[request.protocol] = now_s()

    @contextlib.asynccontextmanager
    async def closing(self, server: web.Server) -> AsyncIterator[None]:
        task = asyncio.create_task(self._close_for_ever(server))
        try:
            yield
        finally:
            task.cancel()

    async def _close_for_ever(self, server: web.Server) -> None:
        while True:
            # Each check also forgets the connections that have closed.
            await asyncio.sleep(min(1, self._timeout_s / _CHECKS_PER_TIMEOUT))
            time_s, connections = now_s(), server.connections
            self._since_s = {each: self._since_s.get(each, time_s) for each in connections}
            for each in connections:
                if each.transport and time_s - self._since_s[each] > self._timeout_s:
                    each.transport.abort()
