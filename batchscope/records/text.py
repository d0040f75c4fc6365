"""The bytes and the text of users' files, within the limits that docs/inputs.md states."""

import codecs
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from batchscope.errors import InputError

LONGEST_LINE_BYTES = 64 << 20
LARGEST_JSON_BYTES = 2 << 30  # of a text that is decoded whole
MOST_EXPANSION = 200  # a stalled server's log reaches 130, and gzip about 1,000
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


def text_decoder(head: bytes, errors: str) -> codecs.IncrementalDecoder:
    """For UTF-8, 16 or 32. Statistical detectors take a log with colour codes for other encodings."""
    return codecs.getincrementaldecoder(json.detect_encoding(head))(errors)


def is_compressed(stream: io.BufferedReader) -> bool:
    packed = _Counted(stream)
    return _opened(packed) is not packed


def read_expanded(stream: io.BufferedReader, name: str, block_bytes: int) -> Iterator[bytes]:
    """Blocks, with gzip, bzip2, xz or zstd undone."""
    packed, total_bytes = _Counted(stream), 0
    if (archive := _opened(packed)) is packed:
        yield from iter(lambda: stream.read(block_bytes), b"")
        return
    held: list[bytes] = []  # parsing is far slower than expanding, so it waits for the first check
    while block := _expand(archive, name, block_bytes):
        held.append(block)
        total_bytes += len(block)
        if total_bytes <= ALWAYS_EXPANDED_BYTES:
            continue
        if total_bytes > MOST_EXPANSION * packed.bytes_read:
            raise InputError(
                f"{name} expands to over {MOST_EXPANSION} times its size, the limit for an archive past "
                f"{spell_size(ALWAYS_EXPANDED_BYTES)}. If you trust it, decompress it first."
            )
        yield from held
        held = []
    yield from held


def read_text(path: Path, stream: io.BufferedReader) -> Iterator[str]:
    """The file in parts, with every line ended by LF."""
    blocks = read_expanded(stream, str(path), _BLOCK_BYTES)
    first, offset = next(blocks, b""), 0
    decoder = io.IncrementalNewlineDecoder(text_decoder(first, "strict"), translate=True)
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
    """A pipe cannot tell its position. It has no name, so that the content alone tells the format."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self.peek, self.bytes_read = stream, stream.peek, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(memoryview(buffer)[: 1 << 13])  # or it is read far ahead of its use
        self.bytes_read += count
        return count


def _opened(packed: _Counted) -> Any:
    from xopen import xopen  # it loads every format's library, and the engine needs none

    return xopen(cast("BinaryIO", packed), "rb", threads=0)


def _expand(archive: BinaryIO, name: str, size_bytes: int) -> bytes:
    try:
        return archive.read(size_bytes)
    except Exception as error:  # each format's library has errors of its own
        raise InputError(f"Cannot read {name}: {error}.") from error
