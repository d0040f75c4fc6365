"""What every wire format provides."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from batchscope.loadgen.protocols.sse import FIELDS, Read, data_lines
from batchscope.records.load import Failure

Prompt = str | list[int]
E = TypeVar("E", bound="Event")
LARGEST_COUNT = 20_000_000  # twice the longest prompt or reply that can be asked for
Tokens = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_COUNT)]

_LONGEST_ERROR = 500
_LARGEST_ERROR_BYTES = 1 << 20  # it may echo the prompt


@dataclass(slots=True)
class Job:
    prompt: Prompt  # empty if it has messages
    max_tokens: int
    input_tokens: int  # as far as the client can tell
    chat: dict[str, Any] | None = None  # its messages and its tools, for a chat route
    reusable_tokens: int | None = None  # that were sent before, where the client can tell
    shared_tokens: int = 0  # of those, in other conversations
    shared_key: int = 0
    conversation: int | None = None
    turn: int | None = None  # from 1


@dataclass(slots=True)
class Reply:
    chunk_times_s: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None  # None when the server gave no count
    cached_tokens: int | None = None
    reasoning_tokens: int = 0  # as the server counts them
    reasoning_chunks: int = 0  # the first so many hold no part of the answer
    finished: bool = False
    failure: Failure | None = None
    error: str | None = None
    resent: bool = False

    def add_chunk(self, time_s: float, text: str) -> None:
        self.chunk_times_s.append(time_s)
        self.texts.append(text)

    @property
    def answer(self) -> str:
        return "".join(self.texts[self.reasoning_chunks :])

    @property
    def unstreamed_tokens(self) -> int:
        """Reasoning that was counted and not sent. Each chunk holds a token at least."""
        unsent = max(0, (self.output_tokens or 0) - len(self.texts))
        return 0 if self.reasoning_chunks else min(self.reasoning_tokens, unsent)


def failed(failure: Failure, error: str) -> Reply:
    return Reply(failure=failure, error=error)


class Event(msgspec.Struct, gc=False):
    error: Any = None


class JsonProtocol(Generic[E]):
    """A greedy request for exactly `max_tokens`, answered with one JSON object or a stream of them."""

    path: str

    def __init__(self, event_type: type[E], *, stream: bool, extra_body: dict[str, Any]) -> None:
        self._stream, self._extra_body = stream, extra_body
        self._decode = msgspec.json.Decoder(event_type).decode

    def body(self, job: Job) -> bytes:
        return msgspec.json.encode(merged(self._fields(job), self._extra_body))

    def decode(self, reads: list[Read]) -> Reply:
        reply, events = Reply(), data_lines(reads) if self._stream else []
        if not events and reads:  # an error, a whole reply or a web page may come in a stream's place
            whole = b"".join([data for _, data in reads])
            is_stream = self._stream and whole.lstrip().partition(b":")[0] in FIELDS
            events = [] if is_stream else [(reads[-1][0], whole)]
        for time_s, data in events:
            if data == b"[DONE]":
                continue
            try:
                event = self._decode(data)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                return failed(Failure.STREAM_ERROR, f"malformed event: {error_text(data)}")
            if event.error:
                return failed(Failure.STREAM_ERROR, error_text(data))
            self._read(event, time_s, reply)
        if reply.failure is None and not reply.finished:
            return failed(Failure.CUT_STREAM, "the reply ended before its last token")
        return reply

    def advances(self, lines: list[bytes], has_begun: bool) -> bool:
        """Whether any is more than a keep-alive. The last line is unended, and may be a piece of an event."""
        for line in lines:
            name, _, data = line.strip().partition(b":")
            if name not in FIELDS:
                return True  # of a reply that is no stream
            reply = Reply(chunk_times_s=[0.0] * has_begun)  # past the first token, one may have no text
            try:
                if name == b"data":
                    self._read(self._decode(data), 0.0, reply)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                if line is lines[-1]:
                    return True
            if reply.texts or reply.finished:
                return True
        return False

    def _fields(self, job: Job) -> dict[str, Any]:
        raise NotImplementedError

    def _read(self, event: E, time_s: float, reply: Reply) -> None:
        raise NotImplementedError


def merged(fields: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """A null in `extra` removes a field, and an object adds to one."""
    for key, value in extra.items():
        if value is None:
            fields.pop(key, None)
        elif isinstance(value, dict) and isinstance(fields.get(key), dict):
            fields[key] = merged(fields[key], value)
        else:
            fields[key] = value
    return fields


def error_text(body: bytes) -> str:
    """The message in any server's error body."""
    body = body[:_LARGEST_ERROR_BYTES]
    try:
        value = msgspec.json.decode(body)
        for key in ("error", "message"):
            if isinstance(value, dict) and value.get(key):
                value = value[key]
        text = str(value)
    except (ValueError, RecursionError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:_LONGEST_ERROR]
