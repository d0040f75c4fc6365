"""Scripted HTTP servers on loopback, on a thread of their own."""

import asyncio
import contextlib
import itertools
import json
import ssl
import threading
import zlib
from collections.abc import Iterator

from aiohttp import web

DONE = b'data: {"choices":[{"text":"a","finish_reason":"length"}]}\n\n'


@contextlib.contextmanager
def serving(*routes: web.RouteDef, tls: ssl.SSLContext | None = None) -> Iterator[str]:
    """Gives the URL."""
    loop = asyncio.new_event_loop()
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=512).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http{'s' if tls else ''}://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


def answering(status=200, body=b'{"error":"why"}', delay_s=0, **more):
    async def handler(request):
        await asyncio.sleep(delay_s)
        return web.Response(status=status, body=body, **more)

    return handler


class Completions:
    """An OpenAI-style server that runs `slots` requests at once, and keeps what it was sent."""

    def __init__(self, slots=1000, token_s=0.01, owner="someone", sleep=asyncio.sleep):
        self.bodies, self.headers = [], []
        self.running = self.waiting = 0
        self._slots, self._token_s, self._sleep = asyncio.Semaphore(slots), token_s, sleep
        models = json.dumps({"data": [{"id": "m", "owned_by": owner}]}).encode()
        self.routes = [
            web.get("/v1/models", answering(body=models)),
            web.post("/v1/completions", self.complete),
        ]

    async def complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": body["max_tokens"]}
        last = {"choices": [{"text": "", "finish_reason": "length"}], "usage": usage}
        response = web.StreamResponse()
        self.waiting += 1
        async with self._slots:
            self.waiting, self.running = self.waiting - 1, self.running + 1
            if body["stream"]:
                await response.prepare(request)
            for _ in range(body["max_tokens"]):
                await self._sleep(self._token_s)
                if body["stream"]:
                    await response.write(b'data: {"choices":[{"text":" a"}]}\n\n')
            self.running -= 1
        if not body["stream"]:
            return web.json_response(last)
        await response.write(b"data: %b\n\n" % json.dumps(last).encode())
        return response


class CachingReplicas:
    """Replicas at one address, with no metrics. Each caches blocks of words, and counts its hits."""

    BLOCK = 8

    def __init__(self, replicas=1, pool_tokens=10**9, is_sticky=False, rewrite=lambda words: words):
        self._pools = [{} for _ in range(replicas)]
        self._blocks, self._is_sticky, self._rewrite = pool_tokens // self.BLOCK, is_sticky, rewrite
        self._count = 0
        self.routes = [Completions().routes[0], web.post("/v1/completions", self.complete)]

    async def complete(self, request):
        body, self._count = await request.json(), self._count + 1
        words, replied = self._rewrite(body["prompt"].split()), body["max_tokens"]
        chosen = zlib.crc32(request.headers["X-Talk"].encode()) if self._is_sticky else self._count
        pool, held = self._pools[chosen % len(self._pools)], words + ["a"] * replied
        blocks = (
            tuple(held[at : at + self.BLOCK]) for at in range(0, len(held) - self.BLOCK + 1, self.BLOCK)
        )
        keys = list(itertools.accumulate(blocks, lambda *pair: hash(pair), initial=0))[1:]
        cached = self.BLOCK * len(list(itertools.takewhile(pool.__contains__, keys)))
        for key in reversed(keys):
            pool[key] = pool.pop(key, None)
        for key in list(pool)[: max(0, len(pool) - self._blocks)]:
            del pool[key]
        response = web.StreamResponse()
        await response.prepare(request)
        await asyncio.sleep(2e-4 * (len(words) - cached))
        for _ in range(replied):
            await asyncio.sleep(0.01)
            await response.write(b'data: {"choices":[{"text":" a"}]}\n\n')
        usage = {"prompt_tokens": len(words), "completion_tokens": replied}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        last = {"choices": [{"text": "", "finish_reason": "length"}], "usage": usage}
        await response.write(b"data: %b\n\n" % json.dumps(last).encode())
        return response
