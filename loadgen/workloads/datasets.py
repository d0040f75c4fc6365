"""Files of requests, recognised by content: trtllm-bench's, ShareGPT, plain prompts, and traces."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from batchscope.errors import InputError
from batchscope.records.text import LARGEST_JSON_BYTES, read_text, spell_size, split_lines

MOONCAKE_BLOCK_TOKENS = 512
_MOST_TOKENS = 10_000_000
_Count = Annotated[int, Meta(ge=0, le=_MOST_TOKENS)]
_Ids = list[Annotated[int, Meta(ge=0, lt=1 << 32)]]
_COLUMNS = {
    "time": ("timestamp", "time", "arrivaltime"),
    "input": ("contexttokens", "inputtokens", "inputlength", "prompttokens", "requesttokens"),
    "output": ("generatedtokens", "outputtokens", "outputlength", "responsetokens"),
}
_MOST_TITLE_ROWS = 10
_LATEST_S = 1e12
_LOCAL_TIME = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4} \d\d?:\d\d:\d\d([.,]\d{1,6})?( [AP]M)?", re.ASCII)
_DAY_NUMBERS = range(43_831, 54_789)  # a spreadsheet's, for 2020 to 2049
_LONGEST_HEADER = 1 << 16
_SECONDS = re.compile(r"[0-9]{1,19}(?:[.,][0-9]+)?")
_KINDS = "prompt, input_ids, conversations, messages or input_length"


class Row(Struct, gc=False):
    """It has a prompt, or only that prompt's length."""

    prompt: str | list[int] | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    reply: str | None = None  # a recorded one, whose length is to be asked for
    offset_s: float | None = None
    blocks: list[int] = []  # rows whose blocks begin alike share that prefix
    entry: int = 0  # its place in the file, from 1


class Dataset(NamedTuple):
    rows: list[Row]  # in order of arrival, if they all have times
    num_empty: int

    def notices(self, name: str, *, has_osl: bool) -> Iterator[str]:
        if self.num_empty:
            yield f"{name}: left out {self.num_empty:,} entries with no prompt or no output."
        bare = [row.entry for row in self.rows if not (row.output_tokens or row.reply)]
        if bare and not has_osl:
            yield (
                f"{name}: {len(bare):,} of {len(self.rows):,} entries have no output_tokens, and get the "
                f"default --osl. The first is entry {min(bare):,}."
            )


class _Part(Struct, gc=False):
    text: str = ""


class _Turn(Struct, gc=False):
    speaker: str | None = msgspec.field(default=None, name="from")
    role: str | None = None
    value: str | None = None
    content: str | list[_Part] | None = None

    @property
    def is_user(self) -> bool:
        return (self.speaker or self.role or "").strip().lower() in ("human", "user")

    @property
    def text(self) -> str | None:
        content = self.content
        return (
            "\n".join(part.text for part in content) if isinstance(content, list) else self.value or content
        )


class _Entry(Struct, gc=False):
    prompt: str | None = None
    text: str | None = None
    input_ids: _Ids | None = None
    logits: _Ids | None = None  # trtllm-bench's older name for input_ids
    conversations: list[_Turn] | None = None
    messages: list[_Turn] | None = None
    input_length: _Count | None = None
    output_tokens: _Count | None = None
    output_length: _Count | None = None
    max_tokens: _Count | None = None
    timestamp: Annotated[float, Meta(ge=0, le=1e15)] | str | None = None  # in ms, or a date and time
    hash_ids: list[int] = []


_ENTRY = msgspec.json.Decoder(_Entry, strict=False)
_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])  # so that only one entry's turns are in memory at a time


def read_dataset(path: Path) -> Dataset:
    try:
        with path.open("rb") as stream:
            found = list(_rows(path, read_text(path, stream)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Give a part of it.") from None
    for entry, row in enumerate(found, 1):
        if row:
            row.entry = entry
    rows = [row for row in found if row and (row.prompt or row.input_tokens) and row.output_tokens != 0]
    if not rows:
        raise InputError(f"{path} holds no request.")
    if all(row.offset_s is not None for row in rows):
        rows.sort(key=lambda row: row.offset_s or 0)
    first_s = rows[0].offset_s if all(row.offset_s is not None for row in rows) else None
    for row in rows:
        row.offset_s = None if first_s is None else (row.offset_s or 0) - first_s
    return Dataset(rows, len(found) - len(rows))


def _rows(path: Path, texts: Iterator[str]) -> Iterator[Row | None]:
    head = ""
    while not head.strip() and len(head) < _LONGEST_HEADER and (text := next(texts, None)) is not None:
        head += text.lstrip("\ufeff")
    opening, texts = head.lstrip()[:1], itertools.chain([head], texts)
    if opening == "[":
        return _array_rows(path, texts)
    return (_json_rows if opening == "{" else _trace_rows)(path, split_lines(path, texts))


def _array_rows(path: Path, texts: Iterable[str]) -> Iterator[Row | None]:
    data = bytearray()
    for text in texts:
        data += text.encode()
        if len(data) > LARGEST_JSON_BYTES:
            raise InputError(
                f"{path} is over {spell_size(LARGEST_JSON_BYTES)}, the limit for a JSON array. "
                "Give one request on each line."
            )
    for number, entry in enumerate(_decode(data, _ARRAY, str(path)), 1):
        place = f"Entry {number} of {path}"
        yield _row(_decode(entry, _ENTRY, place), place)


def _json_rows(path: Path, lines: Iterator[str]) -> Iterator[Row | None]:
    for number, line in enumerate(lines, 1):
        if text := line.lstrip("\ufeff").strip():
            place = f"{path}:{number}"
            yield _row(_decode(text, _ENTRY, place), place)


def _decode(text: Any, decoder: msgspec.json.Decoder[Any], place: str) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.DecodeError as error:
        raise InputError(f"{place} is not a request in JSON: {error}.") from error
    except RecursionError:
        raise InputError(f"{place} is nested past Python's limit, of about 1,000 levels.") from None


def _row(entry: _Entry, place: str) -> Row | None:
    lengths = (entry.output_tokens, entry.output_length, entry.max_tokens)
    stamp = entry.timestamp
    if isinstance(stamp, str):
        stamp = _time_s(stamp, place) * (1 if _SECONDS.fullmatch(stamp) else 1e3)
    row = Row(
        prompt=entry.input_ids or entry.logits or entry.prompt or entry.text,
        input_tokens=entry.input_length,
        output_tokens=next((length for length in lengths if length is not None), None),
        offset_s=None if stamp is None else stamp / 1e3,
        blocks=entry.hash_ids,
    )
    turns = entry.messages if entry.conversations is None else entry.conversations
    if turns is None:
        if all(value is None for value in (row.prompt, entry.prompt, entry.input_ids, entry.input_length)):
            raise InputError(f"{place} has no {_KINDS}.")
        return row
    said = itertools.dropwhile(lambda turn: not turn.is_user, turns)
    row.prompt, row.reply, *_ = [*(turn.text for turn in said), None, None]
    return row


class _Clock:
    """A trace's times, perhaps as a spreadsheet saved them."""

    def __init__(self) -> None:
        self._orders = ["%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y"]  # those that fit every date so far
        self._firsts_s: dict[str, float] = {}
        self._first_number: float | None = None
        self._may_be_days, self._has_fraction = True, False

    def read(self, cell: str, place: str) -> float:
        if cell[4:5] != "-" and (found := _LOCAL_TIME.fullmatch(cell)):
            return self._read_local(found, place)
        if (time_s := _time_s(cell, place)) >= _LATEST_S:
            raise InputError(f"{place}: {cell[:40]} is too late for a time in seconds. Is it in ms?")
        if self._may_be_days:
            self._first_number = self._first_number or time_s
            self._may_be_days = int(time_s) in _DAY_NUMBERS and abs(time_s - self._first_number) < 31
            self._has_fraction |= not time_s.is_integer()
        return time_s

    def refuse_day_numbers(self, path: Path) -> None:
        if self._may_be_days and self._has_fraction:
            raise InputError(
                f"{path}: a time such as {self._first_number} may be seconds, or a spreadsheet's count of "
                "days. Write the times like 2024-05-10 09:30:00.25, or as seconds from 0."
            )

    def _read_local(self, found: re.Match[str], place: str) -> float:
        """Only the gaps matter, so the order of day and month may stay open while it changes none."""
        text = found[0].replace(found[1], "/", 2).replace(",", ".")
        clock = ("%I" if found[3] else "%H") + ":%M:%S" + ".%f" * bool(found[2]) + " %p" * bool(found[3])
        times_s = {}
        for order in self._orders:
            with contextlib.suppress(ValueError):
                times_s[order] = datetime.strptime(text, f"{order} {clock}").replace(tzinfo=UTC).timestamp()
        self._orders, self._firsts_s = list(times_s), self._firsts_s or times_s
        gaps_s = {round(time_s - self._firsts_s[order], 6) for order, time_s in times_s.items()}
        if len(gaps_s) != 1:
            raise InputError(
                f"{place}: which is the day in {found[0]!r} is unclear. Write it like 2024-05-10 09:30:00.25."
            )
        return next(iter(self._firsts_s.values())) + gaps_s.pop()


def _trace_rows(path: Path, lines: Iterator[str]) -> Iterator[Row | None]:
    head = list(itertools.islice(lines, _MOST_TITLE_ROWS))
    for delimiter, (index, line) in itertools.product(",;\t", enumerate(head)):
        cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter), [])
        names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
        at = {key: names.index(n) for key, known in _COLUMNS.items() for n in known if n in names}
        if {"input", "output"} <= at.keys() and "{" not in line:
            table = csv.reader(itertools.chain(head[index:], lines), delimiter=delimiter)
            try:
                header, clock = next(table), _Clock()
                for row in (row for row in table if any(map(str.strip, row)) and row != header):
                    yield _trace_row(row, at, len(header), clock, f"{path}:{index + table.line_num}")
            except csv.Error as error:
                raise InputError(f"{path}:{index + table.line_num} is not CSV: {error}.") from error
            clock.refuse_day_numbers(path)
            return
    raise InputError(
        f"{path} is neither JSON with {_KINDS} in each entry, nor a table with the columns TIMESTAMP, "
        "ContextTokens and GeneratedTokens."
    )


def _trace_row(cells: list[str], at: dict[str, int], width: int, clock: _Clock, place: str) -> Row:
    if len(cells) <= max(at.values()) or any(map(str.strip, cells[width:])):
        raise InputError(f"{place} has {len(cells)} cells under {width} headings.")
    counts = []
    for cell in (cells[at["input"]].strip(), cells[at["output"]].strip()):
        # A count is whole, so a mark before three digits groups thousands.
        found = re.fullmatch(r"([0-9]{1,7}|[0-9]{1,3}(?:[^\w-][0-9]{3}){1,2})(?:[.,]0{1,2})?", cell)
        if not found or (count := int(re.sub(r"\D", "", found[1]))) > _MOST_TOKENS:
            raise InputError(f"{place}: {cell[:40]!r} is not a count of tokens, up to {_MOST_TOKENS:,}.")
        counts.append(count)
    offset_s = clock.read(cells[at["time"]].strip(), place) if "time" in at else None
    return Row(input_tokens=counts[0], output_tokens=counts[1], offset_s=offset_s)


def _time_s(cell: str, place: str) -> float:
    if _SECONDS.fullmatch(cell):
        return float(cell.replace(",", "."))
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise InputError(
            f"{place}: {cell[:40]!r} is neither seconds nor a time like 2024-05-10 09:30:00.25."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
