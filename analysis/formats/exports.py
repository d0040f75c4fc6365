"""Undo what a log viewer's export did: one JSON document for all the lines, or the newest line first."""

import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from batchscope.analysis.formats import prefixes
from batchscope.analysis.formats.blocks import BLOCK_BYTES
from batchscope.analysis.formats.normalize import normalize_lines
from batchscope.errors import InputError
from batchscope.records.text import LARGEST_JSON_BYTES, spell_size

_DOCUMENT = re.compile(rb'\s*+(?:\[\s*+){0,3}\{\s*+"(?![^\n]*+\n\{)')
_LINE_KEY = re.compile(rb'(?i)"(?:@?message|line|log|text_?payload|values?|body|content|_raw)"\s*:')
_BYTES_OF_A_LINE = re.compile(rb'("MESSAGE"\s*:\s*)(\[[\d,\s]*\])')  # journald's, for one with colours
_EPOCH = re.compile(r"(?<![\d.])1\d{9}(?:\d{3}){0,3}(?![\d.])")
_TIMED_SHARE = 0.8
_HEADER_LINES = 8
_MOST_PROBED = 2000

HasRecords = Callable[[bytes], bool]


def spell_bytes(block: bytes) -> bytes:
    def spelled(found: re.Match[bytes]) -> bytes:
        text = bytes(int(digits[:4]) & 255 for digits in re.findall(rb"\d+", found[2])).decode(
            errors="replace"
        )
        return found[1] + json.dumps(text, ensure_ascii=False).encode()

    return _BYTES_OF_A_LINE.sub(spelled, block) if b'"MESSAGE"' in block else block


class Export:
    """Takes a file's blocks, and gives them with a line for each entry, the oldest first."""

    def __init__(self, source: str, has_records: HasRecords) -> None:
        self._source, self._has_records = source, has_records
        self._document: bytearray | None = None
        self._newest_first: _Spool | None = None
        self._is_new = self._has_no_line = True
        self.first_lines: list[bytes] = []
        self.reversed_lines = 0

    def add(self, block: bytes) -> Iterator[bytes]:
        if self._is_new and _DOCUMENT.match(block) and _LINE_KEY.search(block) and self._has_records(block):
            self._document = bytearray()
        self._is_new = False
        if self._document is None:
            yield from self._in_order(spell_bytes(block))
        elif len(self._document) + len(block) > LARGEST_JSON_BYTES:
            limit = spell_size(LARGEST_JSON_BYTES)
            raise InputError(
                f"{self._source} is over {limit}, the limit for one JSON document. Export it as lines."
            )
        else:
            self._document += block

    def finish(self) -> Iterator[bytes]:
        """Lines that come after this are taken as they are."""
        document, self._document = self._document, None
        for block in _as_lines(document) if document else ():
            yield from self._in_order(block)
        spool, self._newest_first = self._newest_first, None
        if spool:
            self.reversed_lines = spool.num_lines
            yield from spool.backwards()

    def _in_order(self, block: bytes) -> Iterator[bytes]:
        if self._has_no_line:
            self._has_no_line, self.first_lines = False, block.split(b"\n", _HEADER_LINES)[:_HEADER_LINES]
            if self._has_records(block) and _is_newest_first(block):
                self._newest_first = _Spool()
        if self._newest_first:
            self._newest_first.add(block)
        else:
            yield block


class _Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(BLOCK_BYTES)  # noqa: SIM115
        self._ends = [0]  # of whole lines
        self.num_lines = 0

    def add(self, block: bytes) -> None:
        self._file.write(block)
        self.num_lines += block.count(b"\n")
        if block.endswith(b"\n"):
            self._ends.append(self._file.tell())

    def backwards(self) -> Iterator[bytes]:
        with self._file:
            for end, start in itertools.pairwise(reversed(self._ends)):
                self._file.seek(start)
                yield b"\n".join(self._file.read(end - start).split(b"\n")[-2::-1]) + b"\n"


def _is_newest_first(block: bytes) -> bool:
    """Only where each line is an entry: the parts of a wrapped one must stay in order."""
    lines = [line[:4000] for line in block.split(b"\n", _MOST_PROBED)[:_MOST_PROBED] if line.strip()]
    times = [time for line in normalize_lines(b"\n".join(lines)) if (time := _time_of(line))]
    steps = [later - earlier for earlier, later in itertools.pairwise(times)]
    falls, rises = sum(step < 0 for step in steps), sum(step > 0 for step in steps)
    return len(times) >= _TIMED_SHARE * (len(lines) - 1) and falls > max(1, 2 * rises)


def _time_of(line: str) -> float | None:
    epoch = _EPOCH.search(line)
    return prefixes.last_time_s(line) or (float(f"{epoch[0][:10]}.{epoch[0][10:]}") if epoch else None)


def _as_lines(document: bytearray) -> Iterator[bytes]:
    """One that is cut or damaged is left as it is, since its records can still be found."""
    text, lines = document.decode(errors="replace"), []
    try:
        at = 0
        while start := re.compile(r"\S").search(text, at):
            node, at = json.JSONDecoder().raw_decode(text, start.start())
            lines += [json.dumps(entry, ensure_ascii=False) for entry in _entries(node, {})]
    except (ValueError, RecursionError):
        lines = text.removesuffix("\n").split("\n")
    for first in range(0, len(lines), _MOST_PROBED):
        yield spell_bytes(
            "".join(f"{line}\n" for line in lines[first : first + _MOST_PROBED]).encode(errors="replace")
        )


def _entries(node: Any, around: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each with the fields of all that holds it, such as its stream's labels."""
    if isinstance(node, dict):
        has_line = any(isinstance(value, str) and value.count(" ") > 2 for value in node.values())
        lists = {} if has_line else {key: value for key, value in node.items() if _holds_entries(value)}
        own = around | {key: value for key, value in node.items() if key not in lists}
        yield from (entry for value in lists.values() for entry in _entries(value, own)) if lists else [own]
    elif not isinstance(node, list):
        return
    elif node and all(isinstance(each, dict) and each.keys() == {"field", "value"} for each in node):
        yield around | {str(each["field"]): each["value"] for each in node}
    elif node and isinstance(node[0], str):
        yield around | {f"part {index}": part for index, part in enumerate(node)}
    else:
        yield from (entry for each in node for entry in _entries(each, around))


def _holds_entries(node: Any) -> bool:
    if isinstance(node, dict):
        return any(map(_holds_entries, node.values()))
    return isinstance(node, list) and any(isinstance(each, dict | list) for each in node[:1])
