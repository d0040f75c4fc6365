"""A file's new bytes, through rotation and truncation."""

import contextlib
import os
import stat
from io import FileIO
from pathlib import Path

from batchscope.analysis.formats.blocks import BLOCK_BYTES
from batchscope.errors import InputError

_MARK_BYTES = 1 << 16


class Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._mark = b""  # the last bytes read. A file that no longer has them there was truncated
        self._is_copy = False
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"Cannot follow {path}: it is not a file.")
            self._stream = FileIO(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error

    def read(self) -> bytes:
        """At most a block; nothing once it has caught up."""
        if not self._mark:  # a writer that does not append leaves a hole as long as what was truncated
            with contextlib.suppress(OSError, AttributeError):
                self._stream.seek(0, os.SEEK_DATA)
        offset = self._stream.tell()
        data = self._stream.read(BLOCK_BYTES)
        if self._has_mark(self._stream, offset):  # after the read, which a truncation may just precede
            if data or not self._was_replaced():
                self._mark = (self._mark + data[-_MARK_BYTES:])[-_MARK_BYTES:]
                return data
        elif copy := self._find_copy(offset):
            self._switch(copy, self._mark, is_copy=True)
            return self.read()
        is_mid_line = bool(self._mark) and not self._mark.endswith((b"\n", b"\0"))
        try:
            self._switch(FileIO(self._path), b"", is_copy=False)
        except FileNotFoundError:
            return b""
        return b"\n" if is_mid_line else self.read()

    def close(self) -> None:
        self._stream.close()

    def _switch(self, stream: FileIO, mark: bytes, *, is_copy: bool) -> None:
        self.close()
        self._stream, self._mark, self._is_copy = stream, mark, is_copy

    def _has_mark(self, stream: FileIO, offset: int) -> bool:
        position = stream.tell()
        stream.seek(offset - len(self._mark))
        found = stream.read(len(self._mark))
        stream.seek(position)
        return found == self._mark

    def _was_replaced(self) -> bool:
        try:
            return self._is_copy or self._path.stat().st_ino != os.fstat(self._stream.fileno()).st_ino
        except FileNotFoundError:
            return False  # between a rotation's two steps

    def _find_copy(self, offset: int) -> FileIO | None:
        """copytruncate leaves what came since our last reading in a file beside this one."""
        for path in self._path.parent.iterdir():
            if path.name.startswith(self._path.stem) and path.name != self._path.name and path.is_file():
                with contextlib.suppress(OSError):
                    copy = FileIO(path)
                    if self._has_mark(copy, offset):
                        copy.seek(offset)
                        return copy
                    copy.close()
        return None
