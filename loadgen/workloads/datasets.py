"""Files of requests, recognised by content: trtllm-bench's, ShareGPT, plain prompts, and traces."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from batchscope.errors import InputError

MOONCAKE_BLOCK_TOKENS = 512
_Count = Annotated[int, Meta(ge=0, le=10_000_000)]
_Ids = list[Annotated[int, Meta(ge=0)]]
_COLUMNS = {
    "time": ("timestamp", "time", "arrivaltime"),
    "input": ("contexttokens", "inputtokens", "inputlength", "prompttokens", "requesttokens"),
    "output": ("generatedtokens", "outputtokens", "outputlength", "responsetokens"),
}
_MOST_TITLE_ROWS = 10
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


def read_dataset(path: Path) -> Dataset:
    text = _read_text(path).lstrip("\ufeff")
    is_json = re.match(r"\s*[\[{]", text)
    found = list(_json_rows(path, text) if is_json else _trace_rows(path, text))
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


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _json_rows(path: Path, text: str) -> Iterator[Row | None]:
    if re.match(r"\s*\[", text):
        for number, entry in enumerate(_decode(text, list[_Entry], str(path)), 1):
            yield _row(entry, f"Entry {number} of {path}")
        return
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.strip():
            yield _row(_decode(line.lstrip("\ufeff"), _Entry, f"{path}:{number}"), f"{path}:{number}")


def _decode(text: str, kind: Any, place: str) -> Any:
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{place} is not a request in JSON: {error}.") from error


def _row(entry: _Entry, place: str) -> Row | None:
    lengths = (entry.output_tokens, entry.output_length, entry.max_tokens)
    stamp = entry.timestamp
    if isinstance(stamp, str):
        stamp = _time_s(stamp, place) * (1e3 if "-" in stamp else 1)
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


def _trace_rows(path: Path, text: str) -> Iterator[Row | None]:
    for delimiter in ",;\t":
        table = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        try:
            for cells in itertools.islice(table, _MOST_TITLE_ROWS):
                names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
                at = {key: names.index(n) for key, known in _COLUMNS.items() for n in known if n in names}
                if {"input", "output"} <= at.keys() and "{" not in cells[0]:
                    for row in (row for row in table if any(map(str.strip, row)) and row != cells):
                        yield _trace_row(row, at, len(cells), f"{path}:{table.line_num}")
                    return
        except csv.Error as error:
            raise InputError(f"{path}:{table.line_num} is not CSV: {error}.") from error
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
        if not found:
            raise InputError(f"{place}: {cell!r} is not a count of tokens.")
        counts.append(int(re.sub(r"\D", "", found[1])))
    offset_s = _time_s(cells[at["time"]].strip(), place) if "time" in at else None
    return Row(input_tokens=counts[0], output_tokens=counts[1], offset_s=offset_s)


def _time_s(cell: str, place: str) -> float:
    if re.fullmatch(r"[0-9]{1,12}(?:[.,][0-9]+)?", cell):
        return float(cell.replace(",", "."))
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise InputError(
            f"{place}: {cell!r} is neither seconds nor a time like 2024-05-10 09:30:00.25."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
