"""Blocks of UTF-8 lines from a file, however it was saved."""

import codecs
import io
import re
from collections.abc import Iterator

from batchscope.records.text import read_expanded, text_decoder

BLOCK_BYTES = 1 << 21
# As a terminal gets it, as JSON and `cat -v` and journald spell it, and as a browser shows it.
_ESCAPES = (b"\x1b", b"\\u001b", b"\\u001B", b"^[", b"#033", "\ufffd".encode(), "\u241b".encode())
_COLOUR = re.compile(b"(?:" + b"|".join(map(re.escape, _ESCAPES)) + rb")\[[0-9;?]{0,32}[A-HJKhlm]")
_QUOTE_MARKS = re.compile(rb"^(?:> ?)+", re.MULTILINE)
_HOLE = re.compile(rb"\A\0\0+")  # where a log was truncated under its writer
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_BINARY_SHARE = 0.03  # random bytes have 9%
_PROBE_BYTES = 1 << 14


class Decoder:
    """Gives UTF-8 lines that end in LF, as a file's bytes arrive."""

    def __init__(self) -> None:
        self._decoder: codecs.IncrementalDecoder | None = None
        self._rest = b""
        self.is_binary = False

    def decode(self, data: bytes, *, final: bool = False) -> bytes:
        """Whole lines, unless one outgrows a block. What is left over waits for the next call."""
        if self._decoder is None and data:
            data = _HOLE.sub(b"", data)
            self._decoder = text_decoder(data, "replace")
        text = self._decoder.decode(data, final) if self._decoder else ""
        self.is_binary |= _looks_binary(data[:_PROBE_BYTES]) and "\ufffd" in text
        data = self._rest + text.encode()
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
    """Stops where the bytes turn out not to be text, as in a model's weights."""
    blocks = read_expanded(stream, name, BLOCK_BYTES)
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
