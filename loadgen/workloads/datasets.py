"""Files of requests, recognised by content: trtllm-bench's, ShareGPT, plain prompts, and traces."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from batchscope.errors import InputError
from batchscope.records.file_bytes import LARGEST_JSON_BYTES, LONGEST_LINE_BYTES, read_expanded, spell_size

MOONCAKE_BLOCK_TOKENS = 512
_MOST_TOKENS = 10_000_000
_BLOCK_BYTES = 1 << 20
_Count = Annotated[int, Meta(ge=0, le=_MOST_TOKENS)]
_Ids = list[Annotated[int, Meta(ge=0, lt=1 << 32)]]
_COLUMNS = {
    "time": ("timestamp", "time", "arrivaltime"),
    "input": ("contexttokens", "inputtokens", "inputlength", "prompttokens", "requesttokens"),
    "output": ("generatedtokens", "outputtokens", "outputlength", "responsetokens"),
}
_MOST_TITLE_ROWS = 10
_LATEST_S = 1e12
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
            found = list(_rows(path, _texts(path, stream)))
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


def _texts(path: Path, stream: io.BufferedReader) -> Iterator[str]:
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


def _lines(path: Path, texts: Iterable[str]) -> Iterator[str]:
    unended: list[str] = []
    number, length = 1, 0
    for text in itertools.chain(texts, ["\n"]):
        first, *others = text.split("\n")
        unended.append(first)
        if (length := length + len(first)) > LONGEST_LINE_BYTES:
            raise InputError(
                f"{path}:{number} is over {spell_size(LONGEST_LINE_BYTES)}, the limit for a line. "
                "Give one request on each line."
            )
        if others:
            yield "".join(unended)
            yield from others[:-1]
            unended, number, length = others[-1:], number + len(others), len(others[-1])


def _rows(path: Path, texts: Iterator[str]) -> Iterator[Row | None]:
    head = next(texts).lstrip("\ufeff")
    opening, texts = head.lstrip()[:1], itertools.chain([head], texts)
    if opening == "[":
        return _array_rows(path, texts)
    return (_json_rows if opening == "{" else _trace_rows)(path, _lines(path, texts))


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
    said = itertools.dropwhile(lambda turn: (turn.speaker or turn.role) not in ("human", "user"), turns)
    row.prompt, row.reply, *_ = [*(turn.text for turn in said), None, None]
    return row


def _trace_rows(path: Path, lines: Iterator[str]) -> Iterator[Row | None]:
    head = list(itertools.islice(lines, _MOST_TITLE_ROWS))
    for delimiter, (index, line) in itertools.product(",;\t", enumerate(head)):
        cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter), [])
        names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
        at = {key: names.index(n) for key, known in _COLUMNS.items() for n in known if n in names}
        if {"input", "output"} <= at.keys() and "{" not in line:
            table = csv.reader(itertools.chain(head[index:], lines), delimiter=delimiter)
            try:
                header = next(table)
                for row in (row for row in table if any(map(str.strip, row)) and row != header):
                    yield _trace_row(row, at, len(header), f"{path}:{index + table.line_num}")
            except csv.Error as error:
                raise InputError(f"{path}:{index + table.line_num} is not CSV: {error}.") from error
            return
    raise InputError(
        f"{path} is neither JSON with {_KINDS} in each entry, nor a table with the columns TIMESTAMP, "
        "ContextTokens and GeneratedTokens."
    )


def _trace_row(cells: list[str], at: dict[str, int], width: int, place: str) -> Row:
    if len(cells) <= max(at.values()) or any(map(str.strip, cells[width:])):
        raise InputError(f"{place} has {len(cells)} cells under {width} headings.")
    counts = []
    for cell in (cells[at["input"]].strip(), cells[at["output"]].strip()):
        # A count is whole, so a mark before three digits groups thousands.
        found = re.fullmatch(r"([0-9]{1,7}|[0-9]{1,3}(?:[^\w-][0-9]{3}){1,2})(?:[.,]0{1,2})?", cell)
        if not found or (count := int(re.sub(r"\D", "", found[1]))) > _MOST_TOKENS:
            raise InputError(f"{place}: {cell[:40]!r} is not a count of tokens, up to {_MOST_TOKENS:,}.")
        counts.append(count)
    offset_s = _time_s(cells[at["time"]].strip(), place) if "time" in at else None
    if offset_s and offset_s >= _LATEST_S:
        raise InputError(f"{place}: {offset_s:.0f} is too late for a time in seconds. Is it in milliseconds?")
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
