"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from batchscope.records.choices import Device, Dtype, Policy

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout, and nothing else.")]


def option(text: str, default: str | None, metavar: str | None = None) -> Any:
    """A flag that is None unless given, so that it overrides a scenario only then."""
    return typer.Option(
        help=f"{text}  [default: {default}]" if default else text, show_default=False, metavar=metavar
    )


# Each name is a field of EngineSettings.
_ENGINE_FLAGS: dict[str, tuple[Any, Any]] = {
    "device": (Device, option("Where steps run; sim is the simulator.", "auto")),
    "model": (str, option("A hub id, a folder, or the preset llama-3.1-8b.", "by device")),
    "profile": (str, option("The simulator's step times: a name or a file.", "h100")),
    "dtype": (Dtype, option("Of the weights and the KV cache.", "auto")),
    "max_num_tokens": (int, option("Most tokens in one step.", "8192")),
    "max_batch_size": (int, option("Most requests in one step.", "2048")),
    "max_kv_tokens": (int, option("Cap the whole KV pool; 0 is no cap.", "0")),
    "kv_fraction": (float, option("The pool's share of the memory that is left.", "0.9; 0.25 on a CPU")),
    "tokens_per_block": (int, option("The size of a KV block.", "32")),
    "policy": (Policy, option("How requests are admitted.", "guaranteed_no_evict")),
    "chunked_prefill": (bool, option("Split long prompts over steps.", "on")),
    "cuda_graphs": (bool, option("Replay decode steps from CUDA graphs.", "on")),
    "frontend_limit": (int, option("Fault: let only this many requests into the engine at once.", "0, off")),
    "host_ms": (float, option("Fault: add this much host time to each step.", "0, off")),
    "stall_after": (int, option("Fault: hang after this many steps.", "0, off")),
}


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def takes_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the engine's flags to a command, whose `engine_flags` parameter receives those that were given."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        engine_flags = given(**{name: arguments.pop(name) for name in _ENGINE_FLAGS})
        command(**arguments, engine_flags=engine_flags)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "engine_flags"]
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]
        )
        for name, (kind, flag) in _ENGINE_FLAGS.items()
    ]
    wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return wrapper
