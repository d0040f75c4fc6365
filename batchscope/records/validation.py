"""Turn users' mappings into typed records, with errors in the user's terms."""

import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from batchscope.errors import InputError

S = TypeVar("S", bound=msgspec.Struct)


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is set twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, kind: type[S], prepare: Callable[[Any], Any] = lambda data: data) -> S:
    try:
        with path.open("rb") as stream:  # as bytes, so that PyYAML honours a BOM
            data = yaml.load(stream, _Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.position}); save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    try:
        return validated(prepare(data), kind)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def validated(data: object, kind: type[S]) -> S:
    _check_names(data, msgspec.inspect.type_info(kind), prefix="")
    try:
        return msgspec.convert(data, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        where = f"Bad value for {place.rstrip('`')}: " if place else ""
        raise InputError(f"{where}{problem.replace('`', '')}.") from error


def suggest_name(name: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1)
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
