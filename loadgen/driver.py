"""Closed-loop load over aiohttp: each client sends its next request when its last one ends."""

import asyncio
import math
from collections.abc import Callable

import aiohttp

from batchscope.loadgen.prompts import Prompts
from batchscope.loadgen.protocols.base import Read, Reply, error_text
from batchscope.loadgen.target import Target
from batchscope.records.load import Failure, RequestRecord
from batchscope.runtime import now_s

_HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "identity"}  # compression buffers tokens
_OVERLOAD_STATUSES = (408, 429)
# A dead server fails requests at once. A level stops after this many such failures in a row, for each client.
_HOPELESS_FAILURES_PER_CLIENT = 3


def open_session(timeout_s: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # aiohttp's default of 100 connections would cap the load without a word. An idle connection is
        # dropped early, before the server can close it just as it is reused.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=math.inf),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class ClosedLoop:
    def __init__(self, session: aiohttp.ClientSession, target: Target, prompts: Prompts) -> None:
        self._session = session
        self._wire = target.wire
        self._url = target.base_url + self._wire.path
        self._prompts = prompts

    async def run(
        self,
        *,
        level: int,
        concurrency: int,
        max_tokens: int,
        requests: float = math.inf,
        duration_s: float = math.inf,
        on_record: Callable[[RequestRecord], None],
    ) -> list[RequestRecord]:
        """Start requests until either bound is reached, then let those in flight finish."""
        records: list[RequestRecord] = []
        started = failure_streak = 0
        deadline_s = now_s() + duration_s

        async def client(index: int) -> None:
            nonlocal started, failure_streak
            while started < requests:
                started += 1
                record = await self._send(level, index, max_tokens)
                records.append(record)
                on_record(record)
                failure_streak = (
                    failure_streak + 1 if record.failure in (Failure.CONNECTION, Failure.REFUSED) else 0
                )
                hopeless = failure_streak >= _HOPELESS_FAILURES_PER_CLIENT * concurrency
                if hopeless or now_s() >= deadline_s:
                    return

        clients = [asyncio.create_task(client(index)) for index in range(concurrency)]
        try:
            await asyncio.gather(*clients)
        finally:
            for task in clients:
                task.cancel()
        return records

    async def _send(self, level: int, client: int, max_tokens: int) -> RequestRecord:
        body = self._wire.body(self._prompts.next(), max_tokens)
        reads: list[Read] = []
        failure, reply = None, Reply()
        start_s = now_s()
        try:
            async with self._session.post(self._url, data=body, headers=_HEADERS, allow_redirects=False) as r:
                # Only timestamps are taken while the stream runs; parsing waits for its end.
                while data := await r.content.readany():
                    reads.append((now_s(), data))
        except TimeoutError:
            failure, reply.error = Failure.TIMEOUT, f"no complete answer in {self._session.timeout.total:g} s"
        except aiohttp.ClientPayloadError:
            failure, reply.error = Failure.CONNECTION, "the connection closed in mid-stream"
        except (aiohttp.ClientError, OSError) as error:
            failure, reply.error = Failure.CONNECTION, str(error) or type(error).__name__
        end_s = now_s()

        if failure is None and r.status != 200:
            refused = 300 <= r.status < 500 and r.status not in _OVERLOAD_STATUSES
            failure = Failure.REFUSED if refused else Failure.HTTP_ERROR
            reply.error = f"HTTP {r.status}: {error_text(b''.join(data for _, data in reads))}"
        elif failure is None:
            reply = self._wire.decode(reads)
            failure = Failure.STREAM_ERROR if reply.error else None
        return RequestRecord(
            level=level,
            client=client,
            start_s=round(start_s, 6),
            end_s=round(end_s, 6),
            chunks_ms=[round((time_s - start_s) * 1e3, 2) for time_s in reply.chunk_times_s],
            input_tokens=reply.input_tokens,
            output_tokens=len(reply.chunk_times_s) if reply.output_tokens is None else reply.output_tokens,
            output_tokens_estimated=failure is None and reply.output_tokens is None,
            failure=failure,
            error=reply.error,
        )
