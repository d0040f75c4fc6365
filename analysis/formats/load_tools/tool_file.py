"""Any file that a load tool wrote: a result, each request's record, or a by-product."""

from dataclasses import dataclass
from typing import Self

from batchscope.analysis.formats.load_tools import aiperf_records, by_products
from batchscope.analysis.formats.load_tools.result import Result, Timing
from batchscope.analysis.formats.load_tools.result_file import ResultFile

_HEAD_BYTES = 1 << 16


@dataclass
class ToolFile:
    """Takes a file's blocks in order."""

    left_out: str | None = None  # why it says nothing on its own
    _result_file: ResultFile | None = None
    _records: aiperf_records.Records | None = None

    @classmethod
    def recognise(cls, source: str, first_block: bytes) -> Self | None:
        head = first_block[:_HEAD_BYTES]
        if why := by_products.recognise(head):
            return cls(why, _records=aiperf_records.Records() if aiperf_records.SIGN.match(head) else None)
        result_file = ResultFile.recognise(source, head)
        return cls(_result_file=result_file) if result_file else None

    @property
    def results(self) -> list[Result]:
        return self._result_file.results if self._result_file else []

    @property
    def timings(self) -> list[Timing]:
        return self._records.timings if self._records else []

    @property
    def problems(self) -> list[str]:
        reader = self._result_file or self._records
        return reader.problems if reader else []

    def add(self, block: bytes) -> None:
        if reader := self._result_file or self._records:
            reader.add(block)

    def finish(self) -> None:
        if self._result_file:
            self._result_file.finish()

    def release(self) -> None:
        if self._result_file:
            self._result_file.release()
