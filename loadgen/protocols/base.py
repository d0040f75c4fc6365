"""What every wire format provides."""

from dataclasses import dataclass, field
from typing import Protocol

import msgspec

Prompt = str | list[int]
Read = tuple[float, bytes]  # when a read returned, and what it held

_LONGEST_ERROR = 500


@dataclass(slots=True)
class Reply:
    chunk_times_s: list[float] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None  # None when the server gave no count
    error: str | None = None


class Wire(Protocol):
    path: str

    def body(self, prompt: Prompt, max_tokens: int) -> bytes:
        """A streamed, greedy request for exactly `max_tokens`."""

    def decode(self, reads: list[Read]) -> Reply: ...


def error_text(body: bytes) -> str:
    """The message in any server's error body."""
    try:
        value = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        value = body.decode(errors="replace")
    for key in ("error", "message"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    return " ".join(str(value).split())[:_LONGEST_ERROR]
