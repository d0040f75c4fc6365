"""Lines of text from a file, however it was saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO

from batchscope.errors import InputError

_LONGEST_LINE = 1 << 20  # a longer one is read as several
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_GZIP_MAGIC = b"\x1f\x8b"


def read_lines(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """Undoes gzip, UTF-16, a BOM, any line ending and colour codes. Stray bytes become U+FFFD."""
    try:
        raw: IO[bytes] | gzip.GzipFile = stream
        head = stream.peek(64)
        if head.startswith(_GZIP_MAGIC):
            raw = unzipped = gzip.GzipFile(fileobj=stream)
            head = unzipped.peek(64)
        text = io.TextIOWrapper(raw, encoding=_encoding(head[:64]), errors="replace")
        while line := text.readline(_LONGEST_LINE):
            yield (_COLOUR.sub("", line) if "\x1b" in line else line).rstrip("\n")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {name}: {error}.") from error


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a BOM, UTF-16 shows as a zero in every other byte.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 3 and min(even, odd) < len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"
