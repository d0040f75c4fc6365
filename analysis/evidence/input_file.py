"""Read one file, recognising each thing in it by its content."""

import contextlib
import io
import os
import re
import sys
import unicodedata
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from batchscope.analysis.evidence.launch import LaunchReader
from batchscope.analysis.evidence.manifests import read_manifests
from batchscope.analysis.formats.blocks import Decoder, read_blocks, strip_decoration
from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.common_lines import CommonReader
from batchscope.analysis.formats.documents.document import Document
from batchscope.analysis.formats.documents.neighbours import read_neighbours
from batchscope.analysis.formats.documents.table import read_tables
from batchscope.analysis.formats.exports import Export
from batchscope.analysis.formats.gpus import GpuReader
from batchscope.analysis.formats.load_tools import by_products
from batchscope.analysis.formats.load_tools.console import LoadToolReader
from batchscope.analysis.formats.load_tools.tool_file import ToolFile
from batchscope.analysis.formats.metrics.saved import SavedSeries
from batchscope.analysis.formats.metrics.text import PrometheusReader
from batchscope.analysis.formats.scanner import Scanner
from batchscope.analysis.servers import KNOWN, METRICS, builtin_bulk
from batchscope.analysis.servers.builtin_log import BuiltinReader
from batchscope.analysis.servers.triton_config import read_pbtxt
from batchscope.analysis.servers.triton_log import TritonReader
from batchscope.analysis.stats.curve import Series
from batchscope.errors import InputError
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.records.text import LONGEST_LINE_BYTES, spell_size

if TYPE_CHECKING:
    from batchscope.analysis.servers.triton_bulk import Rows

_LEAST_BULK_BYTES = 1 << 15  # a paste is read before numpy would have loaded
STDIN = Path("-")
# A logged prompt may ask about any command, and the built-in engine's memory budget names flags.
_NO_COMMAND = re.compile(r"Received request|Receive: obj=|(?:largest step|KV pool) {1,20}[\d.]{1,12} GiB")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]{1,32}")  # in short runs, as normalising accents is quadratic
_LONGEST_DOCUMENT = 1 << 17  # commands, configs and tables are looked for this far into a file


class InputFile:
    """Takes a file's blocks in order. Its results can be asked for after any `finish`."""

    def __init__(self, source: str) -> None:
        self.size_bytes = self._bytes_read = 0
        self.source, self._has_begun = source, False
        self._tables: list[Series] = []
        self.problems: list[str] = []  # why something that looked readable was not
        self.lines_read = 0
        self._num_lines = 0
        self._collector = collector = Collector(source)
        self.metrics = PrometheusReader(collector, METRICS)
        self._load_tools = LoadToolReader(collector)
        of_logs = [reader(collector, server.options) for server in KNOWN for reader in server.readers]
        self._triton = next(reader for reader in of_logs if isinstance(reader, TritonReader))
        self._own = next(reader for reader in of_logs if isinstance(reader, BuiltinReader))
        self._readers = [self.metrics, self._load_tools, CommonReader(collector), *of_logs]
        self._gpus = GpuReader(source)
        self._scanner = Scanner(
            [marker for reader in self._readers for marker in reader.markers()], collector
        )
        self._export = Export(source, self._scanner.has_samples)
        self._rows: deque[Rows] = deque()
        self._document: Document | None = None
        self._last_taken = 0
        self._unended: list[bytes] = []  # the parts of a line that has outgrown a block
        self._line_bytes = 0
        self.tool_file: ToolFile | None = None
        self.saved: SavedSeries | None = None
        self.left_out: str | None = None  # why, of what a load tool wrote beside its result

    @property
    def lines_skipped(self) -> int:
        return self._num_lines - self.lines_read

    @property
    def is_read(self) -> bool:
        return bool(self.lines_read or (self.saved and self.saved.series))

    def describe_reading(self) -> str:
        if self.saved and (series := self.saved.series):
            count = len({(each.name, *each.labels.items()) for each in series})
            return f"series read {count:,}, points {sum(len(each.values) for each in series):,}"
        return f"lines read {self.lines_read:,}, skipped {self.lines_skipped:,}"

    @property
    def series(self) -> list[Series]:
        """Those that give throughput by clients."""
        return [table for table in self.tables if table.unit and table.points[0].concurrency]

    @property
    def tables(self) -> list[Series]:
        return self._tables or [series for series in [self._load_tools.series] if series]

    @property
    def logs(self) -> list[ServerLog]:
        logs = self._collector.logs()
        for log in logs:
            if self._document and log.server is ServerKind.TRITON:
                log.notes += [note for note in self._document.notes if note not in log.notes]
        gpus = self._gpus.samples
        return logs + [ServerLog(source=self.source, server=ServerKind.ANY, gpus=gpus)] * bool(gpus)

    def add(self, block: bytes) -> None:
        if not block:
            return
        if not self._has_begun:
            self.saved = SavedSeries.recognise(self.source, block, METRICS)
            self.tool_file = None if self.saved else ToolFile.recognise(self.source, block)
        self._has_begun = True
        if whole := self.saved or self.tool_file:
            whole.add(block)
            self._num_lines += block.count(b"\n")
            return
        for part in self._export.add(block):
            self._add_text(part)

    def _add_text(self, block: bytes) -> None:
        if not self._bytes_read:
            self._scanner.hosts.header = [x[:4000].decode(errors="replace") for x in self._export.first_lines]
            self._collector.reversed_lines = self._export.reversed_lines
        self._bytes_read += len(block)
        self._collector.share_read = min(1.0, self._bytes_read / (self.size_bytes or 1))
        # A long line waits for its end, so that one past the limit costs no parsing.
        self._unended.append(block)
        end = block.find(b"\n")
        self._line_bytes += len(block) if end < 0 else end
        if self._line_bytes > LONGEST_LINE_BYTES:
            raise InputError(
                f"{self.source}:{self._num_lines + 1} is over {spell_size(LONGEST_LINE_BYTES)}, the limit "
                "for a line. If this is a log, break the line, as `fold` does."
            )
        if end >= 0:
            self._line_bytes = 0
            self._add_unended()

    def _add_unended(self) -> None:
        blocks, self._unended = self._unended, []
        for block in blocks:
            self._add_lines(block)

    def _add_lines(self, block: bytes) -> None:
        if len(block) >= _LEAST_BULK_BYTES and self._add_own_steps(block):
            return
        first, whole_to_line = self._num_lines + 1, 0
        numbers: Sequence[int]
        split = None
        if len(block) >= _LEAST_BULK_BYTES:
            from batchscope.analysis.servers import triton_bulk

            split = triton_bulk.split_block(block, first, self._scanner.hosts)
        if split:
            rows, block, numbers, count = split
            self._rows += rows
            self.lines_read += count - len(numbers)
            whole_to_line = max(int(part.lines[-1]) for part in rows)
        else:
            count = block.count(b"\n")
            numbers = range(first, first + count + (not block.endswith(b"\n")))
        self._num_lines += count
        block = strip_decoration(block)
        gpu_lines = self._gpus.add(block, numbers, self._collector.share_read)
        if self._document is None:
            self._read_document(block, numbers, gpu_lines)
        self.lines_read += len(gpu_lines - (self._document.taken if self._document else set()))
        self._scanner.add(block, numbers)
        self._scan(whole_to_line)

    def _add_own_steps(self, block: bytes) -> bool:
        """False unless they are all that the block holds, but for a file's first line: its header."""
        start = 0 if self._document else block.find(b"\n") + 1
        if not (steps := builtin_bulk.decode_block(block[start:])):
            return False
        if start:
            self._add_lines(block[:start])
        self._scan(None)
        builtin_bulk.add_steps(self._own, steps, self._num_lines + 1)
        self._num_lines += len(steps)
        self.lines_read += len(steps)
        return True

    def finish(self) -> None:
        if tool_file := self.tool_file:
            tool_file.finish()
            self.problems, self.left_out = tool_file.problems, tool_file.left_out
            self.lines_read = self._num_lines if tool_file.results or tool_file.timings else 0
            return
        if saved := self.saved:
            saved.finish()
            self.problems, self.lines_read = saved.problems, self._num_lines * bool(saved.series)
            return
        for part in self._export.finish():
            self._add_text(part)
        self._add_unended()
        self._scan(None)
        for reader in self._readers:
            reader.finish()

    def _scan(self, whole_to_line: int | None) -> None:
        skipped_before = self._collector.skim.num_skipped
        taken = set(self._scanner.scan(whole_to_line, self._add_rows_before))
        self.lines_read += self._collector.skim.num_skipped - skipped_before
        self._add_rows_before(self._num_lines + 1)
        counted = self._document.taken if self._document else set()
        self.lines_read += sum(line > self._last_taken and line not in counted for line in taken)
        self._last_taken = max(taken, default=self._last_taken)

    def _add_rows_before(self, line: int) -> None:
        """Bulk rows wait for the start-up lines above them, so that a restart falls where it was logged."""
        for _ in range(len(self._rows)):
            rows = self._rows.popleft()
            count = int(rows.lines.searchsorted(line))
            if count:
                rows.take(slice(count)).add_to(self._triton)
            if count < len(rows.lines):
                self._rows.append(rows.take(slice(count, None)) if count else rows)

    def _read_document(self, block: bytes, numbers: Sequence[int], taken: set[int]) -> None:
        # Web pages and input methods give no-break spaces and full-width digits.
        text = block[:_LONGEST_DOCUMENT].decode(errors="replace")
        text = _NOT_ASCII.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)[:_LONGEST_DOCUMENT]
        head = text.replace("\x00", "").split("\n")[:-1]
        by_number = dict(zip(numbers, head, strict=False))
        lines = [by_number.get(number, "") for number in range(1, max(by_number, default=0) + 1)]
        lines = ["" if _NO_COMMAND.search(line) else line for line in lines]
        document = self._document = Document(
            self._collector, lines, is_cut=len(block) > _LONGEST_DOCUMENT, problems=self.problems
        )
        document.taken |= taken
        launches = LaunchReader(document)
        read_pbtxt(document)
        read_manifests(document, launches)
        launches.read_script()
        read_neighbours(document)
        self.left_out = by_products.recognise_console(block[:_LONGEST_DOCUMENT])
        self._tables = [] if self.left_out else read_tables(document)
        document.taken &= by_number.keys()
        self.lines_read += len(document.taken)


def read_input_file(path: Path, before: InputFile | None = None) -> InputFile:
    """`before` is the file that was named before it, which may hold an earlier scrape of its server."""
    file = InputFile("stdin" if path == STDIN else str(path))
    if before:
        file.metrics.processes.follow(before.metrics.processes)
    try:
        if path == STDIN:
            return _read(io.BufferedReader(io.FileIO(sys.stdin.fileno(), closefd=False)), file)
        with path.open("rb") as stream:
            file.size_bytes = os.fstat(stream.fileno()).st_size
            # logrotate's copytruncate leaves a hole as long as the old log.
            with contextlib.suppress(OSError):
                file.size_bytes -= stream.seek(0, os.SEEK_DATA)
            return _read(stream, file)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def parse_lines(lines: Iterable[str], source: str) -> InputFile:
    data = "".join(f"{line}\n" for line in lines).encode()
    return _read(io.BufferedReader(io.BytesIO(data)), InputFile(source))


def _read(stream: io.BufferedReader, file: InputFile) -> InputFile:
    decoder = Decoder()
    try:
        for block in read_blocks(stream, file.source, decoder):
            file.add(block)
        file.finish()
    except MemoryError:
        raise InputError(f"{file.source} does not fit in memory. Give a part of it.") from None
    if file.tool_file:
        file.tool_file.release()
    if decoder.is_binary:
        file.problems.append("it is not text")
    return file
