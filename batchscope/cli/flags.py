"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from batchscope.records.choices import Backend, Device, Dtype, Policy, Quant, RmsNorm

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout, and nothing else.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print all of each finding.")]
Replace = Annotated[bool, typer.Option("--replace", help="Write over a file that batchscope did not write.")]


def option(text: str, default: str | None, metavar: str | None = None) -> Any:
    """A flag that is None unless given, so that it overrides a scenario only then."""
    return typer.Option(
        help=f"{text}  [default: {default}]" if default else text, show_default=False, metavar=metavar
    )


# Each name is a field of EngineSettings.
ENGINE_FLAGS: dict[str, tuple[Any, Any]] = {
    "device": (Device, option("Where steps run; sim is the simulator.", "auto")),
    "model": (str, option("A hub id, a folder, llama-3.1-8b or qwen3-30b-a3b.", "by device")),
    "profile": (str, option("The simulator's card (h100, h200, a100, l4...), or calibrate's file.", "h100")),
    "random_weights": (
        bool,
        option("Seeded random weights, so that --model needs only a config.json.", "off"),
    ),
    "backend": (
        Backend,
        option("Our own code, or transformers' model with its graph rewritten.", "by model"),
    ),
    "rmsnorm": (RmsNorm, option("With autodeploy, the kernel for RMSNorm.", "triton; torch on a CPU")),
    "compile": (bool, option("With autodeploy, run torch.compile too; a CPU needs a C++ compiler.", "off")),
    "dump_graph": (str, option("With autodeploy, write the graph after each pass here.", None, "FOLDER")),
    "trust_remote_code": (bool, option("Run code from the model's own repository.", "off")),
    "dtype": (Dtype, option("Of the weights and the KV cache.", "auto")),
    "quant": (Quant, option("Hold the layers' weights, their inputs and the KV cache in 8 bits.", "none")),
    "max_num_tokens": (int, option("Most tokens in one step.", "8192")),
    "max_batch_size": (int, option("Most requests in one step.", "2048")),
    "max_kv_tokens": (int, option("Cap the whole KV pool, rounded up to a block; 0 is no cap.", "0")),
    "kv_fraction": (float, option("The pool's share of the memory that is left.", "0.9; 0.25 on a CPU")),
    "tokens_per_block": (int, option("The size of a KV block.", "32")),
    "policy": (Policy, option("How requests are admitted.", "guaranteed_no_evict")),
    "chunked_prefill": (bool, option("Split long prompts over steps.", "on")),
    "overlap": (bool, option("Launch each step before the last one's tokens arrive.", "on; off on a CPU")),
    "cuda_graphs": (bool, option("Replay decode steps and small mixed steps from CUDA graphs.", "on")),
    "fusion": (bool, option("On CUDA, use our fused kernels; off is plain PyTorch around attention.", "on")),
    "prefix_cache": (bool, option("Reuse the KV blocks of prompts that begin alike.", "on")),
    "frontend_limit": (int, option("Fault: let only this many requests into the engine at once.", "0, off")),
    "host_ms": (float, option("Fault: add this much host time to each step.", "0, off")),
    "stall_after": (int, option("Fault: hang after this many steps.", "0, off")),
}

HINT_FLAGS: dict[str, tuple[Any, Any]] = {
    "model": (str, option("The model served: a name, a hub id, a folder or a config.json.", "as logged")),
    "gpu": (
        str,
        option("Its card: h100, a100, l40s..., or a .yaml file. These narrow a gain's range.", None),
    ),
    "tp": (int, option("The GPUs of one replica.", "as logged")),
    "quant": (str, option("The weights' precision: bf16, fp8, mxfp4, nvfp4 or int4.", "as logged")),
}

# Each name is a parameter of SourceOptions.parse.
ACCESS_FLAGS: dict[str, tuple[Any, Any]] = {
    "label": (list[str], option("Only series with this label; also !=, =~ and !~.", None, "NAME=VALUE")),
    "api_key_env": (
        str,
        option("Send the key in this variable to each URL, as a bearer token.", None, "NAME"),
    ),
    "header": (list[str], option("Send this too, such as a tenant's X-Scope-OrgID.", None, "'NAME: VALUE'")),
    "ca_file": (str, option("Trust this authority's certificate.", None, "FILE")),
}
SOURCE_FLAGS: dict[str, tuple[Any, Any]] = {
    "since": (
        str,
        option(
            "From so long ago (12h), or from a date, in UTC unless it says.", "1h of a Prometheus", "TIME"
        ),
    ),
    "until": (str, option("Up to this time.", "now", "TIME")),
    **ACCESS_FLAGS,
}

# Those that choose a model and how it runs, as against its limits.
MODEL_KEYS = (
    "device",
    "model",
    "random_weights",
    "backend",
    "rmsnorm",
    "compile",
    "dump_graph",
    "trust_remote_code",
    "dtype",
    "quant",
    "fusion",
)

Command = Callable[..., None]


def takes_flags(parameter: str, table: dict[str, tuple[Any, Any]]) -> Callable[[Command], Command]:
    """Add a table's flags to a command, whose `parameter` receives those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            given = {name: value for name in table if (value := arguments.pop(name)) is not None}
            command(**arguments, **{parameter: given})

        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(name, keyword, default=None, annotation=Annotated[kind | None, flag])
            for name, (kind, flag) in table.items()
        ]
        own = inspect.signature(command).parameters.values()
        every = [each for old in own for each in (added if old.name == parameter else [old])]
        wrapper.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in every}
        return wrapper

    return decorate
