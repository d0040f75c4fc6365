"""Settle a sweep's settings: a scenario file first, then the flags over it."""

import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from batchscope.errors import InputError
from batchscope.records.settings import EngineSettings, LoadSettings, Scenario
from batchscope.records.validation import read_yaml, validated
from batchscope.terminal import notify

S = TypeVar("S", EngineSettings, LoadSettings)
Flags = dict[str, Any]  # by scenario key; only those that the user gave


def settle(path: Path | None, load_flags: Flags, engine_flags: Flags) -> Scenario:
    scenario = read_yaml(path, Scenario, _accept_shorthand) if path else Scenario()
    load = with_flags(scenario.load, _split_concurrency(load_flags))
    if load.url is None:
        if load.model:
            raise InputError("load.model names a model at --url. For the built-in engine, set engine.model.")
        return msgspec.structs.replace(scenario, load=load, engine=with_flags(scenario.engine, engine_flags))
    if ignored := [_flag(key) for key in engine_flags if key != "model"]:
        raise InputError(
            f"{', '.join(ignored)} would set up the built-in engine, but --url names another server."
        )
    if scenario.engine != EngineSettings():
        notify("The scenario's engine section is not used: the load goes to the URL.")
    return msgspec.structs.replace(scenario, load=with_flags(load, engine_flags))


def with_flags(settings: S, flags: Flags) -> S:
    try:
        return validated(msgspec.to_builtins(settings) | flags, type(settings))
    except InputError as error:
        message = re.sub(r"(?<=^Bad value for )(\w+)(\[\d+\])?", lambda match: _flag(match[1]), str(error))
        raise InputError(message) from error


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _accept_shorthand(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    # A section whose lines are all commented out reads as None.
    data = {key: value for key, value in data.items() if value is not None}
    return data | {"load": _split_concurrency(data["load"])} if isinstance(data.get("load"), dict) else data


def _split_concurrency(load: Flags) -> Flags:
    """Take `1,50,100` and `8` as well as a list."""
    levels = load.get("concurrency")
    if not isinstance(levels, str | int):
        return load
    parts = str(levels).replace(",", " ").split()
    if not parts or not all(re.fullmatch(r"0|[1-9]\d{0,9}", part) for part in parts):
        raise InputError(f"Bad concurrency {levels!r}: give whole numbers of clients, as in 1,50,100.")
    return load | {"concurrency": [int(part) for part in parts]}
