"""HTTP/1.1 around llhttp, with no I/O.

A general client wakes a task for every chunk. Here a chunk costs one timestamp, which is what lets one core
keep hundreds of streams on time.
"""

from collections.abc import Callable

import httptools

from batchscope.loadgen.protocols.bounds import Listener, endless, most_bytes, most_events
from batchscope.loadgen.protocols.sse import Read, last_lines
from batchscope.runtime import now_s

_MOST_READS_PER_EVENT = 16
Advances = Callable[[list[bytes], bool], bool]  # whether lines of a body hold any of the reply


def post_head(path: str, host: str, headers: dict[str, str]) -> bytes:
    """It ends before the value of Content-Length."""
    # Compression would buffer tokens.
    own = {"Host": host, "Content-Type": "application/json", "Accept-Encoding": "identity"}
    own["User-Agent"] = "batchscope"
    by_name = {name.lower(): f"{name}: {value}\r\n" for name, value in (*own.items(), *headers.items())}
    return f"POST {path} HTTP/1.1\r\n{''.join(by_name.values())}Content-Length: ".encode()


class Response:
    __slots__ = (
        "_advances",
        "_has_begun",
        "_is_framed",
        "_listener",
        "_max_tokens",
        "_most_bytes",
        "_most_reads",
        "_now_s",
        "_parser",
        "error",
        "is_whole",
        "keep_alive",
        "reads",
        "size",
        "status",
    )

    def __init__(self, max_tokens: int, request_bytes: int, listener: Listener, advances: Advances) -> None:
        self._listener, self._advances = listener, advances
        self._max_tokens, self._most_reads = max_tokens, most_events(max_tokens)
        self._most_bytes = most_bytes(max_tokens, request_bytes)
        self.reads: list[Read] = []
        self.status = self.size = 0
        self.is_whole = self.keep_alive = self._is_framed = self._has_begun = False
        self.error: str | None = None
        self._now_s = 0.0
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> bool:
        """Whether no more is wanted."""
        self._now_s = now_s()
        self.size += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.error = None if self.is_whole else f"the reply is not HTTP/1.1: {error}"
            self.keep_alive = False
            return True
        if self.size > self._most_bytes or (
            len(self.reads) > self._most_reads and self._has_too_many_events()
        ):
            self.error, self.keep_alive = endless(self._max_tokens), False
            return True
        return self.is_whole

    def _has_too_many_events(self) -> bool:
        """A read may be only a piece of an event, or a comment that keeps a queued request alive."""
        most, self._most_reads = most_events(self._max_tokens), 2 * self._most_reads
        events = b"".join([data for _, data in self.reads]).count(b"\ndata:")
        return events >= most or len(self.reads) > _MOST_READS_PER_EVENT * most

    def feed_end(self) -> None:
        """The server closed the connection, which ends a body that has no length."""
        self.is_whole |= bool(self.status) and not self._is_framed
        self.keep_alive = False

    def release(self) -> None:
        """The parser refers back to us, and the collector's pauses would show in the timings."""
        del self._parser

    def on_header(self, name: bytes, value: bytes) -> None:
        self._is_framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.status, self.keep_alive = self._parser.get_status_code(), self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self.reads.append((self._now_s, data))
        # Headers and keep-alives come from a server that hangs too. Telling them apart takes parsing, so
        # after the first token it is done only now and then.
        listener = self._listener
        is_due = not self._has_begun or self._now_s > listener.heard_s + listener.grain_s
        if is_due and self._advances(last_lines(self.reads), self._has_begun):
            listener.heard_s, self._has_begun = self._now_s, True

    def on_message_complete(self) -> None:
        self.is_whole = self.status >= 200
