"""Settle a sweep's settings: a scenario file first, then the flags over it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from batchscope.errors import InputError
from batchscope.loadgen.address import is_loopback, parse_url, variables_of
from batchscope.loadgen.workloads.lengths import check_distributions
from batchscope.records.choices import Arrivals, Search, WireProtocol
from batchscope.records.settings import EngineSettings, LoadSettings, Scenario
from batchscope.records.validation import read_yaml, validated
from batchscope.terminal import notify
from batchscope.workflows.shipped import find_scenario

S = TypeVar("S", bound=msgspec.Struct)
Flags = dict[str, Any]  # by scenario key; only those that the user gave
LEVEL_KEYS = ("concurrency", "rate", "speedup")


def settle(
    path: Path | None, load_flags: Flags, engine_flags: Flags, base: Scenario | None = None
) -> Scenario:
    """`base` stands in where there is no file."""
    scenario = read_yaml(find_scenario(path), Scenario, _accept_shorthand) if path else base or Scenario()
    # Levels given as flags replace the file's, of whatever kind.
    cleared = dict.fromkeys(LEVEL_KEYS) if load_flags.keys() & LEVEL_KEYS else {}
    typed = load_flags
    if "header" in load_flags:
        load_flags = load_flags | {"header": [*scenario.load.header, *load_flags["header"]]}
    load = with_flags(scenario.load, cleared | _expand(load_flags))
    _check_together(load)
    _check_variables(scenario.load, load, typed, str(path or "The run folder"))
    if load.url is None:
        if scenario.engine.trust_remote_code and "trust_remote_code" not in engine_flags:
            raise InputError(
                f"{path or 'The run folder'} would run code from a model's repository. To allow that, add "
                "--trust-remote-code."
            )
        if load.model:
            raise InputError("load.model names a model at --url. For the built-in engine, set engine.model.")
        return msgspec.structs.replace(scenario, load=load, engine=with_flags(scenario.engine, engine_flags))
    if ignored := [flag_of(key) for key in engine_flags if key != "model"]:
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
        message = re.sub(r"(?<=^Bad value for )(\w+)(\[\d+\])?", lambda match: flag_of(match[1]), str(error))
        raise InputError(message) from error


def with_changes(settings: EngineSettings, changes: str, respell: Callable[[str], str]) -> EngineSettings:
    """`changes` is like `quant=fp8,max-batch-size=512`. A switch may stand alone, as in `no-overlap`."""
    flags: Flags = {}
    for change in changes.split(","):
        name, has_value, value = change.partition("=")
        key, value = respell(name.strip().removeprefix("--")).replace("-", "_"), respell(value.strip())
        if not key:
            raise InputError(f"Bad value for --compare: {changes!r} is not like quant=fp8,overlap=false.")
        name = key if has_value else key.removeprefix("no_")
        if name in flags:
            raise InputError(f"In --compare {changes}: {name} is given twice.")
        flags[name] = {"on": True, "off": False}.get(value, value) if has_value else name == key
    try:
        return with_flags(settings, flags)
    except InputError as error:
        raise InputError(f"In --compare {changes}: {error}") from error


def refuse_literal_headers(load: LoadSettings, bind_host: str) -> None:
    """A Locust master gives its settings, unencrypted, to any worker that connects."""
    if not is_loopback(bind_host) and any("${" not in header for header in load.header):
        raise InputError(
            "A header's value would go to the workers unencrypted. Write it as 'Name: ${VARIABLE}', and set "
            "that variable for the master and each worker."
        )


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def _accept_shorthand(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    # A section whose lines are all commented out reads as None.
    data = {key: value for key, value in data.items() if value is not None}
    return data | {"load": _expand(data["load"])} if isinstance(data.get("load"), dict) else data


def _expand(load: Flags) -> Flags:
    """Take the forms that people type: `1,50,100`, a body in JSON, and headers or an SLO as a mapping."""
    load = load | {
        key: _split(key, load[key]) for key in LEVEL_KEYS if isinstance(load.get(key), str | int | float)
    }
    for key in ("isl", "osl"):
        if isinstance(text := load.get(key), str) and re.fullmatch(r"-?[0-9]{1,18}", text):
            load[key] = int(text)
    if isinstance(body := load.get("extra_body"), str):
        try:
            load["extra_body"] = msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise InputError(f"--extra-body must be a JSON object: {error}.") from error
    if isinstance(headers := load.get("header"), dict | str):
        load["header"] = [headers] if isinstance(headers, str) else [f"{k}: {v}" for k, v in headers.items()]
    if isinstance(slo := load.get("slo"), dict):
        load["slo"] = ",".join(f"{name}={bound}" for name, bound in slo.items())
    return load


def _split(key: str, levels: object) -> list[float]:
    parts = str(levels).replace(",", " ").split()
    is_whole = key == "concurrency"
    number = r"0|[1-9][0-9]{0,9}" if is_whole else r"(?:0|[1-9][0-9]{0,9})(?:\.[0-9]+)?|\.[0-9]+"
    if not parts or not all(re.fullmatch(number, part) for part in parts):
        example = "whole numbers of clients, as in 1,50,100" if is_whole else "numbers, as in 0.5,2,8"
        raise InputError(f"Bad {key} {levels!r}: give {example}.")
    return [int(part) if is_whole else float(part) for part in parts]


def _check_variables(stored: LoadSettings, load: LoadSettings, typed: Flags, source: str) -> None:
    """Files are passed around, so one must not choose both a variable and another machine to send it to."""
    if not load.url or "url" in typed or is_loopback(parse_url(load.url).hostname or ""):
        return
    key = "" if "api_key_env" in typed else load.api_key_env
    if names := variables_of(msgspec.structs.replace(stored, url=load.url, api_key_env=key)):
        raise InputError(
            f"{source} would send the environment's {', '.join(names)} to {load.url}. If you trust that "
            "server, give its address yourself, with --url."
        )


def _check_together(load: LoadSettings) -> None:
    """All that can be refused before a server starts."""
    check_distributions(load)
    for flag, url in (("--url", load.url), *(("--metrics-url", each) for each in load.metrics_urls)):
        if url:
            parse_url(url, flag)
    slo = load.objective
    kinds = [flag_of(key) for key in LEVEL_KEYS if getattr(load, key)]
    for is_wrong, message in (
        (len(kinds) > 1, f"Give only one of {' and '.join(kinds)}. --max-connections bounds an open loop."),
        (load.arrivals is not Arrivals.POISSON and not load.rate, "--arrivals needs --rate."),
        (load.search is Search.SLO and not slo, "--search slo needs --slo, as in --slo ttft=500ms,itl=50ms."),
        (slo and (slo.ttft_ms or slo.itl_ms) and not load.stream, "An SLO on ttft or itl needs streaming."),
        (
            load.dataset and (load.isl or load.prefix_tokens),
            "--dataset gives the prompts: leave out --isl and --prefix-tokens.",
        ),
        (
            load.think_time and load.rate and not (load.turns or load.dataset),
            "--rate sets when requests leave, so --think-time needs --turns or --concurrency.",
        ),
        (
            load.session_header is not None
            and not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", load.session_header),
            "--session-header takes a header's name, such as X-Session-ID.",
        ),
        (
            not load.url and (load.metrics_url or load.server_log),
            "--metrics-url and --server-log need --url.",
        ),
        (
            not load.url and load.protocol is WireProtocol.TGI,
            "The built-in engine does not speak tgi. Give --url.",
        ),
    ):
        if is_wrong:
            raise InputError(message)
