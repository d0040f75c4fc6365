"""Recognise a load tool's JSON by its start, and decode only the keys that we use."""

import re
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import msgspec

from batchscope.analysis.formats.load_tools import (
    aiperf,
    batchscope_bench,
    guidellm,
    sglang_bench,
    trtllm_bench,
    vllm_bench,
)
from batchscope.analysis.formats.load_tools.result import Result
from batchscope.analysis.formats.load_tools.summary import Unusable
from batchscope.errors import InputError
from batchscope.records.text import LARGEST_JSON_BYTES, spell_size

_TOOLS = (aiperf, guidellm, batchscope_bench, trtllm_bench, vllm_bench, sglang_bench)
_MOST_RUNS = 1000
_START = re.compile(rb'((?:\s*(?:```|//|#)[^\n]*\n){0,9})\s*(?:\[\s*)?\{\s*"')  # maybe in a code fence
_CLOSING_FENCE = re.compile(rb"```\s*\Z")
# Objects that were appended, or joined by cat. Inside one, a comma would stand between them.
# A run that was killed leaves its line unclosed, and the next is appended after it.
_SEAM = re.compile(rb'\}\s*(?=\{\s*")|\n(?=\{")')
_NOT_A_NUMBER = re.compile(rb"(?<=[\s:,\[])(?:NaN|-?Infinity)(?=\s*[,\]}])")  # as Python's json writes them


class ResultFile:
    """Takes a file's blocks in order."""

    def __init__(self, source: str, tool: ModuleType) -> None:
        self._source, self._tool, self._data = source, tool, bytearray()
        self.results: list[Result] = []
        self.problems: list[str] = []

    @classmethod
    def recognise(cls, source: str, head: bytes) -> "ResultFile | None":
        if not _START.match(head):
            return None
        tool = next((tool for tool in _TOOLS if all(re.search(sign, head) for sign in tool.SIGNS)), None)
        return cls(source, tool) if tool else None

    def add(self, block: bytes) -> None:
        if len(self._data) + len(block) > LARGEST_JSON_BYTES:
            raise InputError(
                f"{self._source} is over {spell_size(LARGEST_JSON_BYTES)}, the limit for a result. "
                "Save it without each request's record."
            )
        self._data += block

    def finish(self) -> None:
        self.results, self.problems = [], []
        for line, text in self._documents():
            try:
                decoded = _decode(text, self._tool.Report)
                for report in decoded if isinstance(decoded, list) else [decoded]:
                    self._take(report.results(self._source), line)
            except msgspec.ValidationError as error:
                self._refuse(_describe_mismatch(text, error), line)
            except RecursionError:
                self._refuse("its JSON is nested past Python's limit, of about 1,000 levels", line)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                self._refuse(_describe_damage(text, line or 1, error), line)
            except Unusable as error:
                self._refuse(str(error), line)
        if len(self.results) > _MOST_RUNS:
            self.problems.append(f"only the last {_MOST_RUNS:,} runs are read")
            del self.results[:-_MOST_RUNS]

    def release(self) -> None:
        """For a file that will not grow, so that a folder of them is never in memory at once."""
        self._data = bytearray()

    def _take(self, found: list[Result | Unusable], line: int | None) -> None:
        for number, each in enumerate(found, 1):
            if isinstance(each, Result):
                self.results.append(each)
            else:
                self._refuse(str(each), line, f"run {number} of " * (len(found) > 1))

    def _unfenced(self) -> bytearray:
        """Its lines keep their numbers."""
        start = _START.match(self._data)
        if not (start and start[1]):
            return self._data
        return bytearray(b"\n" * start[1].count(b"\n") + _CLOSING_FENCE.sub(b"", self._data[start.end(1) :]))

    def _documents(self) -> Iterator[tuple[int | None, bytes | bytearray]]:
        """Each with its first line, if there are several."""
        data = self._unfenced()
        if self._tool not in (vllm_bench, sglang_bench) or data[:64].lstrip().startswith(b"["):
            yield None, data
            return
        # One more than is kept, so that `finish` says that some were not.
        seams = deque((found.end() for found in _SEAM.finditer(data)), _MOST_RUNS + 1)
        starts = [*seams] if len(seams) > _MOST_RUNS else [0, *seams]
        line = 1 + data.count(b"\n", 0, starts[0])
        for start, end in zip(starts, [*starts[1:], len(data)], strict=True):
            if (text := data[start:end]).strip():
                yield line if seams else None, text
            line += text.count(b"\n")

    def _refuse(self, why: str, line: int | None, part: str = "") -> None:
        place = f" at line {line:,}" if line else ""
        self.problems.append(f"{part}the result of {self._tool.TOOL}{place} cannot be used: {why}")


def _decode(text: bytes | bytearray, report: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=report | list[report], strict=False)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        mended, count = _NOT_A_NUMBER.subn(b"null", text)
        if not count:
            raise
        return msgspec.json.decode(mended, type=report | list[report], strict=False)


def _describe_mismatch(text: bytes | bytearray, error: Exception) -> str:
    why, _, path = str(error).replace("`", "").partition(" - at $")
    if "got null" in why and _NOT_A_NUMBER.search(text):
        return f"{path.lstrip('.')} is not a number"
    why = "it is not a value that we know" if why.startswith("Invalid") else why[0].lower() + why[1:]
    return f"at {path.lstrip('.') or 'its top'}, {why}"


def _describe_damage(text: bytes | bytearray, first_line: int, error: Exception) -> str:
    found = re.search(r"([^:]{0,99}) \(byte (\d+)\)", str(error))
    # A string that was cut runs into the newline that ends every file that we read.
    if "truncated" in str(error) or (found and not text[int(found[2]) : int(found[2]) + 64].strip()):
        return "it is cut short, as by a run that was stopped or a copy that did not finish"
    if found:
        line = first_line + text.count(b"\n", 0, int(found[2]))
        if "trailing characters" in found[1]:
            return f"other text follows it at line {line:,}; give that as a file of its own"
        return f"its JSON is damaged at line {line:,} ({found[1].strip()})"
    return "its JSON is damaged" + " (it is not UTF-8)" * isinstance(error, UnicodeDecodeError)
