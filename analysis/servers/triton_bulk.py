"""Read a block's Triton iteration lines all at once, with numpy.

A busy server logs a hundred a second, all in one layout. The first such line gives that layout: where each
key stands among the line's colons. Every line that matches it is read here, and any other is left to the
scanner, which gives the same samples more slowly.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from batchscope.analysis.formats import prefixes
from batchscope.analysis.formats.hosts import Hosts, Seen
from batchscope.analysis.servers.triton_log import KEYS, LIMIT_KEYS, TritonReader, build_sample
from batchscope.records import triton
from batchscope.records.server_log import Sample

Integers = NDArray[np.int64]
_MARKER = triton.ACTIVE.encode()
_PROBED_LINES = 200
_MOST_LAYOUTS = 8  # in one block: containers and ranks each have their own prefix
_LEAST_LINES = 64  # below this, the scanner is as quick
_PAD = 256  # so that a window can start at any byte of the block
_KEY = re.compile(rb'"([A-Za-z ]{1,48})\\*"$')
_STAMP = re.compile(rb' ?\\*"(\d\d-\d\d-\d{4} \d\d:\d\d:\d\d(?:\.\d{6})?)\\*"')
_FLAT_OBJECT = re.compile(rb'\{\\*"[^{}]*\}')
_WORD = 8  # bytes
_MOST_DIGITS = 15


@dataclass
class Rows:
    """Consecutive iterations of one host's engines."""

    simulated: bool
    lines: Integers
    columns: dict[str, Integers]
    stamps: NDArray[np.uint8] | None

    def take(self, which: slice | Integers | NDArray[np.bool_]) -> "Rows":
        columns = {key: column[which] for key, column in self.columns.items()}
        stamps = None if self.stamps is None else self.stamps[which]
        return Rows(self.simulated, self.lines[which], columns, stamps)

    def counts(self, start: int, end: int) -> list[dict[str, int]]:
        values = zip(*(column[start:end].tolist() for column in self.columns.values()), strict=True)
        return [dict(zip(self.columns, row, strict=True)) for row in values]

    def samples(self, start: int, end: int) -> list[Sample]:
        lines, times = self.lines[start:end].tolist(), self._times_s(start, end)
        rows = zip(self.counts(start, end), lines, times, strict=True)
        return [sample for row in rows if (sample := build_sample(*row))]

    def extremes(self) -> set[int]:
        """Where the batch, the queue and the pool are at their highest and lowest."""
        active, scheduled = self.columns[triton.ACTIVE], self.columns[triton.SCHEDULED]
        heights = [active, scheduled, active - scheduled, self.columns.get(triton.USED_BLOCKS, active)]
        return {int(at) for each in heights if len(each) for at in (each.argmax(), each.argmin())}

    def add_to(self, reader: TritonReader) -> None:
        for run in _runs(self):
            (first,), (counts,) = run.samples(0, 1), run.counts(0, 1)
            track = reader.add("", first, counts, simulated=run.simulated)
            if track.last is first:
                rest = run.take(slice(1, None))
                track.add_many(len(rest.lines), rest.samples, rest.extremes())
            else:  # another rank gave it, so it may have given the next ones too
                for sample in run.samples(1, len(run.lines)):
                    reader.add("", sample, counts, simulated=run.simulated)
            reader.collector.bound()

    def _times_s(self, start: int, end: int) -> list[float | None]:
        if self.stamps is None:
            return [None] * (end - start)
        times: list[float | None] = []
        second, second_s = "", None
        text, width = self.stamps[start:end].tobytes().decode("latin-1"), self.stamps.shape[1]
        for at in range(0, len(text), width):
            if text[at : at + 19] != second:
                second = text[at : at + 19]
                second_s = prefixes.last_time_s(second.replace(" ", ""))
            fraction = text[at + 20 : at + width]
            whole = second_s is None or not fraction.isdecimal()
            times.append(second_s if whole else (second_s or 0) + float(f"0.{fraction}"))
        return times


def split_block(
    block: bytes, first_line: int, hosts: Hosts
) -> tuple[list[Rows], bytes, list[int], int] | None:
    """The rows, the other lines with their numbers, and the count of lines. None if there is no gain."""
    if not block.endswith(b"\n") or _MARKER not in block:
        return None
    probed = (line for line in block.split(b"\n", _PROBED_LINES)[:_PROBED_LINES] if _MARKER in line)
    hosts.learn(Seen(line.decode(errors="replace"), triton.ACTIVE, is_sample=True) for line in probed)
    if hosts.are_named or b"==> " in block:  # each line must then be asked whose it is
        return None
    data = np.frombuffer(block + bytes(_PAD), np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.concatenate([[0], ends[:-1] + 1])
    colons = np.flatnonzero(data == ord(":"))
    first_colons = np.searchsorted(colons, np.append(starts, len(block)))
    left = np.ones(len(ends), bool)
    groups: dict[tuple[object, ...], list[Rows]] = {}
    at = 0
    for _ in range(_MOST_LAYOUTS):
        index = _next_candidate(block, starts, left, at)
        if index is None:
            break
        at = index + 1
        same = np.flatnonzero(left & (np.diff(first_colons) == np.diff(first_colons[index : index + 2])))
        if len(same) < _LEAST_LINES:
            continue
        line = block[starts[index] : ends[index]]
        if rows := _read_like(line, data, colons, same, starts[same], first_colons[same]):
            left[rows.lines] = False
            rows.lines += first_line
            width = None if rows.stamps is None else rows.stamps.shape[1]
            groups.setdefault((rows.simulated, width, *rows.columns), []).append(rows)
    if not groups:
        return None
    others = np.flatnonzero(left)
    rest = b"".join(
        block[a : b + 1] for a, b in zip(starts[others].tolist(), ends[others].tolist(), strict=True)
    )
    return [_merge(group) for group in groups.values()], rest, (others + first_line).tolist(), len(ends)


def _runs(rows: Rows) -> Iterator[Rows]:
    """Split wherever the counter does not advance by one or a limit changes: another engine may begin."""
    if (counter := rows.columns.get(triton.ITERATION)) is None:
        breaks = np.zeros(len(rows.lines) - 1, bool)
    else:
        same_limits = _same_as_before(rows, LIMIT_KEYS)
        rows = rows.take(np.append(True, (np.diff(counter) != 0) | ~same_limits))
        breaks = np.diff(rows.columns[triton.ITERATION]) != 1
    breaks |= ~_same_as_before(rows, LIMIT_KEYS)
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(rows.lines)]
    return (rows.take(slice(start, end)) for start, end in itertools.pairwise(edges))


def _same_as_before(rows: Rows, keys: tuple[str, ...]) -> NDArray[np.bool_]:
    same = np.ones(len(rows.lines) - 1, bool)
    for key in rows.columns.keys() & keys:
        same &= np.diff(rows.columns[key]) == 0
    return same


def _next_candidate(block: bytes, starts: Integers, left: NDArray[np.bool_], at: int) -> int | None:
    for index in (np.flatnonzero(left[at:]) + at).tolist():
        end = starts[index + 1] if index + 1 < len(starts) else len(block)
        if block.find(_MARKER, starts[index], end) >= 0:
            return int(index)
    return None


def _read_like(
    line: bytes, data: NDArray[np.uint8], colons: Integers, lines: Integers, starts: Integers, first: Integers
) -> Rows | None:
    """Those of the `lines` that have the layout of `line`. `first` indexes each one's first colon."""
    message = next((found for found in _FLAT_OBJECT.finditer(line) if _MARKER in found[0]), None)
    if message is None or not _is_json(message[0]):
        return None
    words = np.ndarray((len(data) - _WORD + 1,), "<u8", data, strides=(1,))
    matches = np.ones(len(lines), bool)
    columns, stamps = {}, None
    for position, colon in enumerate(re.finditer(b":", line)):
        key = _KEY.search(line, max(message.start(), colon.start() - 64), colon.start())
        name = key[1].decode() if key and colon.start() < message.end() else None
        if key is None or name not in (*KEYS, triton.TIMESTAMP):
            continue
        if name == triton.FREE_BLOCKS and triton.USED_BLOCKS.encode() in message[0]:
            continue
        at = colons[first + position]
        # No two keys have the same length and the same first letters.
        matches &= _same_bytes(words, np.maximum(at - len(key[0]), 0), key[0][:_WORD])
        if name != triton.TIMESTAMP:
            columns[name], valid = _parse_counts(data, at + 1 + (line[colon.end()] == ord(" ")))
            matches &= valid
        elif stamp := _STAMP.match(line, colon.end()):
            begin, width = at + stamp.start(1) - colon.start(), len(stamp[1])
            stamps = sliding_window_view(data, width)[begin]
            matches &= data[begin + width] == line[stamp.end(1)]
    if not {triton.ACTIVE, triton.SCHEDULED} <= columns.keys() or not matches.any():
        return None
    simulated = re.search(triton.SIMULATED.encode() + rb'\\*": ?true', message[0]) is not None
    return Rows(simulated, lines, columns, stamps).take(matches)


def _is_json(message: bytes) -> bool:
    try:
        json.loads(message.replace(b"\\", b""))
    except ValueError:
        return False
    return True


def _same_bytes(words: NDArray[np.uint64], at: Integers, expected: bytes) -> NDArray[np.bool_]:
    same = np.ones(len(at), bool)
    for offset in range(0, len(expected), _WORD):
        part = expected[offset : offset + _WORD]
        mask = np.uint64((1 << 8 * len(part)) - 1)
        same &= words[at + offset] & mask == np.uint64(int.from_bytes(part, "little"))
    return same


def _parse_counts(data: NDArray[np.uint8], at: Integers) -> tuple[Integers, NDArray[np.bool_]]:
    """The number at each offset, and whether there is one that a comma or a brace ends."""
    values = np.zeros(len(at), np.int64)
    reading, valid = np.ones(len(at), bool), np.zeros(len(at), bool)
    for place in range(_MOST_DIGITS + 1):
        byte = data[at + place]
        digit = byte - np.uint8(ord("0"))
        if place:
            valid |= reading & ((byte == ord(",")) | (byte == ord("}")))
        reading &= digit < 10
        if not reading.any():
            break
        values = np.where(reading, values * 10 + digit, values)
    return values, valid


def _merge(group: list[Rows]) -> Rows:
    first = group[0]
    if len(group) == 1:
        return first
    lines = np.concatenate([rows.lines for rows in group])
    columns = {key: np.concatenate([rows.columns[key] for rows in group]) for key in first.columns}
    stamps = [rows.stamps for rows in group if rows.stamps is not None]
    merged = Rows(first.simulated, lines, columns, np.concatenate(stamps) if stamps else None)
    return merged.take(np.argsort(lines))
