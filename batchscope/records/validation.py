"""Turn users' mappings into typed records, with errors in the user's terms."""

import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from batchscope.errors import InputError
from batchscope.records.safe_yaml import LARGEST_YAML_BYTES, ExpansionBudget, Loader, PastLimit
from batchscope.records.text import read_whole

S = TypeVar("S", bound=msgspec.Struct)
_LONGEST_PROBLEM = 200


def read_yaml(path: Path, kind: type[S], prepare: Callable[[Any], Any] = lambda data: data) -> S:
    text = read_whole(path, LARGEST_YAML_BYTES, "YAML")  # as bytes, so that PyYAML honours a BOM
    try:
        data = Loader(text, ExpansionBudget()).get_single_data()
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.position}); save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        place = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else path
        if isinstance(error, PastLimit):
            raise InputError(f"{place}: {error.problem}. Write the settings out plainly.") from error
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{place} is not valid YAML: {problem[:_LONGEST_PROBLEM]}.{_hint(text)}") from error
    try:
        return validated(prepare(data), kind)
    except InputError as error:
        raise InputError(f"{path}: {error}{_hint(text)}") from error


def _hint(text: bytes) -> str:
    """What an editor does not show."""
    if re.search(rb"(?m)(?:^ *|:)\xc2\xa0", text):
        return " It has no-break spaces, as from a web page; make them plain ones."
    return " Indent with spaces, not tabs." if re.search(rb"(?m)^ *\t", text) else ""


def validated(data: object, kind: type[S]) -> S:
    _check_names(data, msgspec.inspect.type_info(kind), prefix="")
    try:
        return msgspec.convert(data, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        where = f"Bad value for {place.rstrip('`')}: " if place else ""
        raise InputError(f"{where}{problem.replace('`', '')}.") from error


def suggest_name(name: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(name[:_LONGEST_PROBLEM], known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"The keys here are {', '.join(known)}."


def _check_names(data: object, kind: msgspec.inspect.Type, prefix: str) -> None:
    """Refuse unknown keys and choices, naming the right ones: msgspec's own errors do not."""
    if isinstance(kind, msgspec.inspect.UnionType):
        for member in kind.types:
            _check_names(data, member, prefix)
    if isinstance(kind, msgspec.inspect.EnumType) and isinstance(data, str):
        choices = [member.value for member in kind.cls]
        if data not in choices:
            raise InputError(f"Bad value for {prefix[:-1]}: {data!r} is not one of {', '.join(choices)}.")
    if isinstance(kind, msgspec.inspect.ListType) and isinstance(data, list):
        for item in data:
            _check_names(item, kind.item_type, prefix)
    if not isinstance(kind, msgspec.inspect.StructType) or not isinstance(data, Mapping):
        return
    known = {field.encode_name: field.type for field in kind.fields}
    for key, value in data.items():
        if key not in known:
            raise InputError(f"Unknown key {prefix}{key}. {suggest_name(str(key), list(known))}")
        _check_names(value, known[key], f"{prefix}{key}.")
