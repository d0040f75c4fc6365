"""What keeps one client from taking the server from the others. docs/engine.md states the limits."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator

from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.records.json_shape import json_shape
from batchscope.runtime import now_s

MOST_BODY_BYTES = 16 << 20  # a 128K-token prompt takes about 1 MB
MOST_OPEN_BODY_BYTES = 1 << 30
MOST_OPEN_PROMPT_TOKENS = 1 << 26
NEEDS_KEY = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
_DEEPEST_JSON = 64
_SPARE_JSON_VALUES = 50_000  # beside a prompt's token ids


class TooLarge(RequestRefused):
    status = 413


class Overloaded(RequestRefused):
    status = 429


class TooSlow(RequestRefused):
    status = 408


class Budget:
    """An amount that the open requests share."""

    def __init__(self, most: int, noun: str) -> None:
        self._most, self._noun = most, noun
        self.used = 0

    def take(self, amount: int) -> None:
        if self.used + amount > self._most:
            raise Overloaded(f"The server is full: it holds at most {self._most:,} {self._noun}. Try again.")
        self.used += amount

    @contextlib.contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.used -= amount


class Patience:
    """How long, in all, one client may keep the server waiting. Meanwhile its tokens pile up."""

    def __init__(self, total_s: float) -> None:
        self._total_s = self._left_s = total_s

    async def wait(self, work: Awaitable[object], task: str) -> None:
        start_s = now_s()
        try:
            async with asyncio.timeout(self._left_s):
                await work
        except TimeoutError:
            raise TooSlow(f"The client took over {self._total_s:g} s to {task}.") from None
        self._left_s -= now_s() - start_s


def check_body_size(size_bytes: int) -> None:
    if size_bytes > MOST_BODY_BYTES:
        raise TooLarge(f"The request body is over {MOST_BODY_BYTES >> 20} MiB. Shorten it.")


def check_json_shape(body: bytes | bytearray, context_tokens: int) -> None:
    """Decoded, each `[],` takes twenty times its size."""
    most_values = context_tokens + _SPARE_JSON_VALUES
    if body.count(b"[") + body.count(b"{") <= _DEEPEST_JSON and body.count(b",") < most_values:
        return
    shape = json_shape(body)
    if shape.depth > _DEEPEST_JSON:
        raise RequestRefused(f"The request body is nested more than {_DEEPEST_JSON} deep.")
    if shape.values > most_values:
        raise RequestRefused(
            f"The request body holds {shape.values} values, and the model's context {context_tokens} tokens. "
            "Shorten it."
        )
