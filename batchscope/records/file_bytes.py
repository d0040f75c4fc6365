"""The bytes and lines of users' files, within the limits that docs/inputs.md states."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from batchscope.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
LONGEST_LINE_BYTES = 64 << 20
LARGEST_JSON_BYTES = 2 << 30  # of a text that is decoded whole
MOST_EXPANSION = 200  # a stalled server's log reaches 130, and gzip itself about 1,000
ALWAYS_EXPANDED_BYTES = 16 << 20
_BLOCK_BYTES = 1 << 20


def spell_size(size_bytes: int) -> str:
    power = min(3, (size_bytes.bit_length() - 1) // 10)
    return f"{size_bytes / 1024**power:g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def read_whole(path: Path, most_bytes: int, what: str) -> bytes:
    """It may be a pipe or a device, which states no size."""
    data = bytearray()
    try:
        with path.open("rb") as stream:
            while len(data) <= most_bytes and (part := stream.read(_BLOCK_BYTES)):
                data += part
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > most_bytes:
        raise InputError(
            f"{path} is over {spell_size(most_bytes)}, the limit for {what}. Is it the right file?"
        )
    return bytes(data)


def read_expanded(stream: io.BufferedReader, name: str, block_bytes: int) -> Iterator[bytes]:
    """Blocks, with gzip undone."""
    try:
        if stream.peek(2).startswith(GZIP_MAGIC):
            yield from _gunzip(_Counted(stream), name, block_bytes)
        else:
            yield from iter(lambda: stream.read(block_bytes), b"")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error


def read_text(path: Path, stream: io.BufferedReader) -> Iterator[str]:
    """The file in parts, with every line ended by LF."""
    blocks = read_expanded(stream, str(path), _BLOCK_BYTES)
    first, offset = next(blocks, b""), 0
    encoding = "utf-16" if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    for block in itertools.chain([first], blocks, [b""]):
        try:
            yield decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            at = offset + len(block) - len(error.object) + error.start
            raise InputError(f"{path} is not UTF-8 text (at byte {at}); save it as UTF-8.") from error
        offset += len(block)


def split_lines(path: Path, texts: Iterable[str]) -> Iterator[str]:
    unended: list[str] = []
    number, length = 1, 0
    for text in itertools.chain(texts, ["\n"]):
        first, *others = text.split("\n")
        unended.append(first)
        if (length := length + len(first)) > LONGEST_LINE_BYTES:
            raise InputError(
                f"{path}:{number} is over {spell_size(LONGEST_LINE_BYTES)}, the limit for a line. "
                "Give one record on each line."
            )
        if others:
            yield "".join(unended)
            yield from others[:-1]
            unended, number, length = others[-1:], number + len(others), len(others[-1])


class _Counted(io.RawIOBase):
    """A pipe cannot tell its position."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self.bytes_read = stream, 0

    def read(self, size: int = 1 << 13) -> bytes:
        data = self._stream.read(min(size, 1 << 13))  # gzip would read far ahead of what it has expanded
        self.bytes_read += len(data)
        return data


def _gunzip(packed: _Counted, name: str, block_bytes: int) -> Iterator[bytes]:
    archive, total_bytes = gzip.GzipFile(fileobj=packed, mode="rb"), 0
    held: list[bytes] = []  # parsing is far slower than expanding, so it waits for the first check
    while block := archive.read(block_bytes):
        held.append(block)
        total_bytes += len(block)
        if total_bytes <= ALWAYS_EXPANDED_BYTES:
            continue
        if total_bytes > MOST_EXPANSION * packed.bytes_read:
            raise InputError(
                f"{name} expands to over {MOST_EXPANSION} times its size, the limit for gzip past "
                f"{spell_size(ALWAYS_EXPANDED_BYTES)}. If you trust it, decompress it first."
            )
        yield from held
        held = []
    yield from held
