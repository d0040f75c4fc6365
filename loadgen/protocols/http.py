"""HTTP/1.1 around llhttp, with no I/O.

A general client wakes a task for every chunk. Here a chunk costs one timestamp, which is what lets one core
keep hundreds of streams on time.
"""

import httptools

from batchscope.loadgen.protocols.sse import Read
from batchscope.runtime import now_s

_LARGEST_REPLY_BYTES = 1 << 28


def post_head(path: str, host: str, headers: dict[str, str]) -> bytes:
    """It ends before the value of Content-Length."""
    # Compression would buffer tokens.
    own = {"Host": host, "Content-Type": "application/json", "Accept-Encoding": "identity"}
    own["User-Agent"] = "batchscope"
    by_name = {name.lower(): f"{name}: {value}\r\n" for name, value in (*own.items(), *headers.items())}
    return f"POST {path} HTTP/1.1\r\n{''.join(by_name.values())}Content-Length: ".encode()


class Response:
    __slots__ = (
        "_is_framed",
        "_now_s",
        "_parser",
        "error",
        "is_whole",
        "keep_alive",
        "reads",
        "size",
        "status",
    )

    def __init__(self) -> None:
        self.reads: list[Read] = []
        self.status = self.size = 0
        self.is_whole = self.keep_alive = self._is_framed = False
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
            self.error, self.keep_alive = (
                None if self.is_whole else f"the reply is not HTTP/1.1: {error}",
                False,
            )
            return True
        if self.size > _LARGEST_REPLY_BYTES:
            self.error = f"the reply passed {_LARGEST_REPLY_BYTES >> 20} MiB without ending"
            return True
        return self.is_whole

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

    def on_message_complete(self) -> None:
        self.is_whole = self.status >= 200
