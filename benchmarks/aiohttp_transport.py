"""`diagnose`, with aiohttp's client in the place of the default driver's own HTTP transport.

`python -m benchmarks.load_generator URL --aiohttp` runs it. It does the least that a transport can: it
has no deadlines and no bounds on a reply.
"""

import runpy
from unittest.mock import patch

import aiohttp

from batchscope.loadgen.drivers.requester import Requester
from batchscope.loadgen.protocols.base import Job, Reply
from batchscope.runtime import now_s


class AiohttpTransport:
    def __init__(self, requester: Requester) -> None:
        self._protocol, self._url = requester.protocol, requester.address.url
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)

    async def prepare(self, connections: int) -> None:
        """aiohttp cannot connect ahead."""

    async def send(self, job: Job) -> tuple[Reply, float]:
        reads = []
        async with self._session.post(
            self._url + self._protocol.path, data=self._protocol.body(job)
        ) as reply:
            reply.raise_for_status()
            while data := await reply.content.readany():
                reads.append((now_s(), data))
        end_s = now_s()
        return self._protocol.decode(reads), end_s

    async def close(self) -> None:
        await self._session.close()


if __name__ == "__main__":
    with patch("batchscope.loadgen.drivers.asyncio_driver.HttpTransport", AiohttpTransport):
        runpy.run_module("batchscope", run_name="__main__")
