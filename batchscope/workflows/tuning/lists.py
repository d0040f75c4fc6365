"""The values that a tune tries for each setting."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from batchscope.errors import InputError
from batchscope.records.settings import EngineSettings
from batchscope.records.tune import KNOBS, Grid, Value
from batchscope.workflows.scenario import flag_of, with_flags
from batchscope.workflows.tuning.launch_command import NAME, PORT

Lists = Sequence[tuple[str, list[str]]]  # each name, and its values as they were typed


def split_values(option: str) -> tuple[str, list[str]]:
    """NAME=A,B. A comma within brackets, as in JSON, belongs to the value."""
    name, has_values, text = option.partition("=")
    if not has_values:
        raise InputError("--values takes a name and its values, as in --values dtype=auto,fp8.")
    words, depth = [""], 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth <= 0:
            words.append("")
        else:
            words[-1] += character
    return name.strip(), [word.strip() for word in words]


def parse_grid(lists: Lists) -> Grid:
    grid: Grid = {}
    for name, words in sorted(lists, key=lambda each: (*KNOBS, each[0]).index(each[0])):
        if name in grid:
            raise InputError(f"The values of {name} are given twice. Give one list, with commas.")
        grid[name] = _of_knob(name, " ".join(words).split()) if name in KNOBS else _of_place(name, words)
    return grid


def _of_knob(name: str, words: list[str]) -> list[Any]:
    if not words:
        raise InputError(f"{flag_of(name)} is empty. Give values with commas between them.")
    values = [getattr(with_flags(EngineSettings(), {name: word}), name) for word in words]
    if None in values:
        raise InputError(
            f"Bad value for {flag_of(name)}: {','.join(words)!r} holds something other than numbers."
        )
    distinct = list(dict.fromkeys(values))
    return distinct if name == "policy" else sorted(distinct, key=lambda value: value or math.inf)


def _of_place(name: str, words: list[str]) -> list[Value]:
    if name == PORT or not NAME.fullmatch(name):
        raise InputError(
            f"--values: a name begins with a letter, holds only letters, digits, _ and -, and is not {PORT}."
        )
    if not any(words):
        raise InputError(f"--values {name}= is empty. Give values with commas between them.")
    distinct = list(dict.fromkeys(words))
    numbers = {number for number in map(_number, distinct) if number is not None}
    return [*sorted(numbers)] if len(numbers) == len(distinct) else [*distinct]


def _number(word: str) -> float | None:
    """Only one that is written as it was typed, since the server must get just that."""
    with contextlib.suppress(ValueError):
        number = float(word) if "." in word else int(word)
        if str(number) == word and abs(number) < 2**63:
            return number
    return None
