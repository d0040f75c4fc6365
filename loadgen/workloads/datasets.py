"""Files of requests and of conversations, recognised by content."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from batchscope.errors import InputError
from batchscope.loadgen.workloads.entries import decode, read_entry
from batchscope.loadgen.workloads.rows import Dataset, Row
from batchscope.loadgen.workloads.traces import LONGEST_HEADER, trace_rows
from batchscope.records.text import LARGEST_JSON_BYTES, read_text, spell_size, split_lines

_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])  # so that entries are decoded one at a time
_GROWING_SHARE = 0.75  # of turns; an agent's prompt shrinks now and then, when it is compacted


def read_dataset(path: Path) -> Dataset:
    try:
        with path.open("rb") as stream:
            found = list(_rows(path, read_text(path, stream)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Give a part of it.") from None
    rows, num_empty = _conversations(found)
    if not rows:
        raise InputError(f"{path} holds no request.")
    _settle_lengths(rows)
    _settle_times(rows)
    return Dataset(rows, num_empty)


def _conversations(entries: list[Row]) -> tuple[list[Row], int]:
    """With how many turns were empty."""
    sessions: dict[str | int, list[Row]] = {}
    num_empty = 0
    for number, entry in enumerate(entries, 1):
        turns, entry.later = [turn for turn in entry.turns if not turn.is_empty], ()
        for turn in turns:
            turn.entry = number
        # A chat request holds its whole history, whatever session it names.
        roles = {message.role for message in entry.messages}
        is_alone = entry.session is None or bool(
            roles & {"assistant"} or (roles & {"system"} and entry.session in sessions)
        )
        sessions.setdefault(number if is_alone else entry.session or "", []).extend(turns)
        num_empty += not turns
    rows = []
    for turns in filter(None, sessions.values()):
        is_timed = all(turn.offset_s is not None for turn in turns)
        first, *later = sorted(turns, key=lambda turn: (turn.turn, is_timed and turn.offset_s))
        first.later = tuple(later)
        rows.append(first)
    return rows, num_empty


def _settle_lengths(rows: list[Row]) -> None:
    """Where nothing says what a turn reuses, lengths that do not grow are of what each one adds."""
    pairs = [
        (before, turn)
        for row in rows
        for before, turn in itertools.pairwise(row.turns)
        if turn.input_tokens and not turn.blocks and turn.kept_tokens is None
    ]
    growing = sum((before.input_tokens or 0) < (turn.input_tokens or 0) for before, turn in pairs)
    for before, turn in reversed(pairs):
        if growing < _GROWING_SHARE * len(pairs) and not turn.is_whole:
            turn.new_tokens, turn.input_tokens = turn.input_tokens, None
        elif (turn.input_tokens or 0) <= (before.input_tokens or 0):
            turn.kept_tokens = 0


def _settle_times(rows: list[Row]) -> None:
    """Conversations that all begin at once have each a clock of their own, and so no arrival times."""
    starts_s = {row.offset_s for row in rows}
    is_timed = None not in starts_s and (
        len(starts_s) > 1 or len(rows) == 1 or not any(row.later for row in rows)
    )
    if is_timed:
        rows.sort(key=lambda row: row.offset_s or 0)
    first_s = rows[0].offset_s or 0
    for row in rows:
        # A later turn's time becomes the gap since the one before.
        for before, turn in reversed(list(itertools.pairwise(row.turns))):
            has_gap = turn.offset_s is not None and before.offset_s is not None
            turn.offset_s = (turn.offset_s or 0) - (before.offset_s or 0) if has_gap else None
        row.offset_s = (row.offset_s or 0) - first_s if is_timed else None


def _rows(path: Path, texts: Iterator[str]) -> Iterator[Row]:
    head = ""
    while not head.strip() and len(head) < LONGEST_HEADER and (text := next(texts, None)) is not None:
        head += text.lstrip("\ufeff")
    opening, texts = head.lstrip()[:1], itertools.chain([head], texts)
    if opening == "[":
        return _array_rows(path, texts)
    return (_json_rows if opening == "{" else trace_rows)(path, split_lines(path, texts))


def _array_rows(path: Path, texts: Iterable[str]) -> Iterator[Row]:
    data = bytearray()
    for text in texts:
        data += text.encode()
        if len(data) > LARGEST_JSON_BYTES:
            raise InputError(
                f"{path} is over {spell_size(LARGEST_JSON_BYTES)}, the limit for a JSON array. "
                "Give one request on each line."
            )
    for number, entry in enumerate(decode(data, _ARRAY, str(path)), 1):
        yield read_entry(entry, f"Entry {number} of {path}")


def _json_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if text := line.lstrip("\ufeff").strip():
            yield read_entry(text, f"{path}:{number}")
