"""Blocks of UTF-8 lines from a file, however it was saved."""

import codecs
import io
import re
from collections.abc import Iterator

from batchscope.records import file_bytes

BLOCK_BYTES = 1 << 21
GZIP_MAGIC = file_bytes.GZIP_MAGIC
# As a terminal gets it, as JSON and `cat -v` and journald spell it, and as a browser shows it.
_ESCAPES = (b"\x1b", b"\\u001b", b"\\u001B", b"^[", b"#033", "\ufffd".encode(), "\u241b".encode())
_COLOUR = re.compile(b"(?:" + b"|".join(map(re.escape, _ESCAPES)) + rb")\[[0-9;?]{0,32}[A-HJKhlm]")
_QUOTE_MARKS = re.compile(rb"^(?:> ?)+", re.MULTILINE)
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_BINARY_SHARE = 0.03  # random bytes have 9%
_PROBE_BYTES = 1 << 14


class Decoder:
    """Undoes UTF-16, a BOM and any line ending, as a file's bytes arrive."""

    def __init__(self) -> None:
        self._utf16: codecs.IncrementalDecoder | None = None
        self._started = False
        self._rest = b""
        self.is_binary = False

    def decode(self, data: bytes, *, final: bool = False) -> bytes:
        """Whole lines, unless one outgrows a block. What is left over waits for the next call."""
        if not self._started and data:
            self._started = True
            if encoding := _utf16_encoding(data[:64]):
                self._utf16 = codecs.getincrementaldecoder(encoding)(errors="replace")
            data = data.removeprefix(codecs.BOM_UTF8)
        if self._utf16:
            data = self._utf16.decode(data, final).encode()
        self.is_binary |= _looks_binary(data[:_PROBE_BYTES])
        data = self._rest + data
        if b"\r" in data:
            # Beside LF, a lone CR is a progress bar redrawing itself, and editors count no line for it.
            data = data.replace(b"\r\n", b"\n") if b"\n" in data else data.replace(b"\r", b"\n")
        end = len(data) if final else data.rfind(b"\n") + 1
        if not end and len(data) > BLOCK_BYTES:
            end = len(data)
        data, self._rest = data[:end], data[end:]
        return data + b"\n" if final and data and not data.endswith(b"\n") else data


def strip_decoration(data: bytes) -> bytes:
    """Colours, and the marks of a quotation."""
    if b"\n>" in data or data.startswith(b">"):
        data = _QUOTE_MARKS.sub(b"", data)
    return _COLOUR.sub(b"", data) if any(escape in data for escape in _ESCAPES) else data


def read_blocks(stream: io.BufferedReader, name: str, decoder: Decoder) -> Iterator[bytes]:
    """Also undoes gzip. Stops where the bytes turn out not to be text, as in a model's weights."""
    blocks = file_bytes.read_expanded(stream, name, BLOCK_BYTES)
    data = next(blocks, b"")
    while data:
        following = next(blocks, b"")
        block = decoder.decode(data, final=not following)
        if decoder.is_binary:
            return
        yield block
        data = following


def _looks_binary(probe: bytes) -> bool:
    controls = len(probe) - len(probe.translate(None, _CONTROL_BYTES))
    return controls > max(16, _BINARY_SHARE * len(probe))


def _utf16_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a BOM, UTF-16 shows as a zero in every other byte.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 3 and min(even, odd) < len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
