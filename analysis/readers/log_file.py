"""Read one file, recognising each record by its content."""

import io
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from batchscope.analysis.readers.batchscope_log import BatchscopeReader
from batchscope.analysis.readers.objects import find_objects
from batchscope.analysis.readers.text import read_lines
from batchscope.analysis.readers.triton import TritonReader
from batchscope.errors import InputError
from batchscope.records.server_log import ServerLog

STDIN = Path("-")


@dataclass
class LogFile:
    source: str
    lines_read: int = 0
    lines_skipped: int = 0
    logs: list[ServerLog] = field(default_factory=list)


def read_log_file(path: Path) -> LogFile:
    if path == STDIN:
        return parse_log(
            read_lines(io.BufferedReader(io.FileIO(sys.stdin.fileno(), closefd=False)), "stdin"), "stdin"
        )
    try:
        with path.open("rb") as stream:
            return parse_log(read_lines(stream, str(path)), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def parse_log(lines: Iterable[str], source: str) -> LogFile:
    result, total = LogFile(source), 0

    def counted() -> Iterator[str]:
        nonlocal total
        for line in lines:
            total += 1
            yield line

    readers = BatchscopeReader(source), TritonReader(source)
    for record in find_objects(counted()):
        if any(reader.read(record) for reader in readers):
            result.lines_read += record.num_lines
    result.lines_skipped = total - result.lines_read
    result.logs = [log for reader in readers for log in reader.collector.logs if log.samples]
    return result
