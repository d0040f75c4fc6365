"""The keywords of `sweep` and `tune`. Each is the flag of that name, and docs/sweep.md explains it."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from enum import Enum
from typing import Any, TypedDict, TypeVar, cast

import msgspec
from msgspec import structs

from batchscope.errors import InputError
from batchscope.records.settings import EngineSettings, LoadSettings
from batchscope.records.validation import suggest_name
from batchscope.workflows.scenario import Flags

T = TypeVar("T")
PathLike = str | os.PathLike[str]
_ENGINE_KEYS = {field.encode_name for field in structs.fields(EngineSettings)}
_LOAD_KEYS = {field.encode_name for field in structs.fields(LoadSettings)} - _ENGINE_KEYS


class _Shared(TypedDict, total=False):
    concurrency: int | Iterable[int]
    rate: float | Iterable[float]
    speedup: float | Iterable[float]
    arrivals: str
    burst_size: float
    slo: str
    requests: int
    warmup: int
    duration: float
    stagger: float
    url: str | None
    protocol: str
    model: str | None
    stream: bool
    timeout: float
    stall_timeout: float
    api_key_env: str
    header: Mapping[str, str] | Iterable[str]
    extra_body: Mapping[str, Any]
    ca_file: PathLike
    metrics_url: str | Iterable[str] | None
    server_log: PathLike | Iterable[PathLike] | None
    isl: int | str
    osl: int | str
    prefix_tokens: int
    prefixes: int
    turns: int | str
    think_time: float | str
    session_header: str
    dataset: PathLike | None
    tokenizer: PathLike
    seed: int
    reuse_prompts: bool
    max_connections: int
    driver: str
    processes: int
    device: str
    profile: PathLike
    random_weights: bool
    backend: str
    rmsnorm: str
    compile: bool
    dump_graph: PathLike
    trust_remote_code: bool
    dtype: str
    quant: str
    tokens_per_block: int
    chunked_prefill: bool
    overlap: bool
    cuda_graphs: bool
    fusion: bool
    prefix_cache: bool
    frontend_limit: int
    host_ms: float


class SweepOptions(_Shared, total=False):
    search: str
    max_num_tokens: int
    max_batch_size: int
    max_kv_tokens: int
    kv_fraction: float
    policy: str
    stall_after: int


class TuneOptions(_Shared, total=False):
    max_num_tokens: int | Iterable[int]
    max_batch_size: int | Iterable[int]
    max_kv_tokens: int | Iterable[int]
    kv_fraction: float | Iterable[float]
    policy: str | Iterable[str]


def known_options(options: Mapping[str, object], known: Iterable[str]) -> Flags:
    """None is as if the keyword were left out."""
    known = sorted(known)
    if unknown := next((name for name in options if name not in known), None):
        raise InputError(f"Unknown keyword {unknown}. {suggest_name(unknown, known)}")
    return {name: _plain(value) for name, value in options.items() if value is not None}


def as_flags(options: Mapping[str, object], known: Iterable[str]) -> tuple[Flags, Flags]:
    """The load's, and the engine's."""
    given = known_options(options, known)
    if "header" in given:
        given["header"] = _as_lines(given["header"], "{}: {}".format)
    return {k: v for k, v in given.items() if k in _LOAD_KEYS}, {
        k: v for k, v in given.items() if k in _ENGINE_KEYS
    }


def as_access(api_key_env: object, header: object, ca_file: object) -> Flags:
    return {
        "api_key_env": checked("api_key_env", api_key_env, str | None),
        "header": checked("header", _as_lines(header, "{}: {}".format), list[str] | None),
        "ca_file": checked("ca_file", ca_file, str | None),
    }


def as_labels(label: object) -> list[str] | None:
    """A mapping's values are taken as they are, whatever they hold."""

    def quoted(name: object, value: object) -> str:
        return '{}="{}"'.format(name, re.sub(r'["\\]', r"\\\g<0>", str(value)))

    return cast("list[str] | None", checked("label", _as_lines(label, quoted), list[str] | None))


def as_time(name: str, value: object) -> str | None:
    return cast(
        "str | None", checked(name, value.isoformat() if isinstance(value, datetime) else value, str | None)
    )


def _as_lines(given: object, spell: Callable[[object, object], str]) -> object:
    if isinstance(given, Mapping):
        return [spell(*pair) for pair in given.items()]
    return [given] if isinstance(given, str) else given


def as_name(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        hint = " Give several as separate arguments, as in *paths." * isinstance(path, Iterable)
        raise InputError(f"Expected a path, not a {type(path).__name__}.{hint}")
    return str(os.fspath(path))


def checked(name: str, value: T, kind: Any) -> T:
    try:
        return cast(T, msgspec.convert(_plain(value), kind))
    except msgspec.ValidationError as error:
        raise InputError(f"Bad value for {name}: {str(error).replace('`', '')}.") from error


def _plain(value: Any) -> Any:
    """Notebooks hold paths, ranges and numpy's numbers."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return (
        list(map(_plain, value))
        if isinstance(value, Iterable) and not isinstance(value, str | bytes)
        else value
    )
