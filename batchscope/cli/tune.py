"""diagnose tune"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import ENGINE_FLAGS, Json, option, takes_flags
from batchscope.cli.load_flags import LOAD_FLAGS
from batchscope.errors import InputError, ServerError

_LISTS: dict[str, tuple[Any, Any]] = {
    "max_num_tokens": (str, option("Token budgets to try.", "256 to 32768, with no other list", "N,N,...")),
    "max_batch_size": (str, option("Batch limits to try.", None, "N,N,...")),
    "max_kv_tokens": (str, option("Caps on the KV pool to try; 0 is no cap.", None, "N,N,...")),
    "kv_fraction": (str, option("Shares of the free memory to try for the pool.", None, "X,X,...")),
    "policy": (str, option("Of guaranteed_no_evict, max_utilization and static_batch.", None, "NAME,...")),
}
_LOAD_FLAGS = {key: flag for key, flag in LOAD_FLAGS.items() if key != "search"} | {
    "url": (str, option("Where the launched server listens.", None)),
    "concurrency": (str, option("Clients: a closed loop.", "100", "N")),
    "rate": (str, option("Requests a second: an open loop.", None, "R")),
    "speedup": (str, option("Replay a trace this many times faster.", "1", "X")),
    "slo": (str, option("Recommend only a trial that meets this, as in ttft=500ms,itl=50ms.", None)),
    "requests": (int, option("Requests in each trial.", "10 a client, 2 on a CPU engine; 20 s of a rate")),
    "warmup": (int, option("Short requests before each trial.", "1; 1 a client with --launch")),
    "stagger": (float, option("Seconds over which the clients start.", "0.6 ms a client")),
}
_ENGINE_FLAGS = {key: flag for key, flag in ENGINE_FLAGS.items() if key not in (*_LISTS, "stall_after")} | {
    "device": (ENGINE_FLAGS["device"][0], option("cuda and cpu run the real engine.", "sim")),
    "model": (str, option("A hub id, a folder or a preset; for sim, also a config.json.", "the profile's")),
}


@takes_flags("lists", _LISTS)
@takes_flags("load_flags", _LOAD_FLAGS)
@takes_flags("engine_flags", _ENGINE_FLAGS)
def tune(
    *,
    lists: dict[str, Any],
    verify: Annotated[
        bool, typer.Option("--verify", help="Rerun the best three on the real engine.")
    ] = False,
    launch: Annotated[
        str | None,
        option("Start your own server for each trial, with a {NAME} for each list.", None, "COMMAND"),
    ] = None,
    values: Annotated[
        list[str] | None, option("Values to try for another {NAME} in --launch. Repeat it.", None, "NAME=A,B")
    ] = None,
    launch_timeout: Annotated[float, typer.Option(help="Seconds that it may take to be healthy.")] = 1200,
    scenario: Annotated[Path | None, typer.Option(help="A YAML file of settings. Flags override it.")] = None,
    out: Annotated[Path | None, option("The folder to make, or to resume from.", "runs/DATE-TIME")] = None,
    as_json: Json = False,
    load_flags: dict[str, Any],
    engine_flags: dict[str, Any],
) -> None:
    """Try lists of settings under one load, and recommend the best.

    Every combination runs: on the simulator, the real engine (--device) or your own server (--launch).

    Example: diagnose tune --max-num-tokens 512,2048,8192 --isl 2000 --slo ttft=2s
    """
    import msgspec

    from batchscope.analysis.report.tuning import render_tune
    from batchscope.cli.output import terminal_width
    from batchscope.records.tune import Outcome
    from batchscope.terminal import printable
    from batchscope.workflows.tuning import tune as workflow
    from batchscope.workflows.tuning.lists import split_values
    from batchscope.workflows.tuning.request import settle_tune

    request = settle_tune(
        scenario, lists, load_flags, engine_flags, launch, [*map(split_values, values or ())]
    )
    result, folder = workflow.tune(request, out, verify=verify, launch_timeout_s=launch_timeout)
    if as_json:
        print(json.dumps(msgspec.to_builtins(result) | {"folder": str(folder.path)}, indent=2))
    else:
        plot = f" (the plot is {folder.plot_path.name})" * folder.plot_path.exists()
        print(printable(f"\n{render_tune(result, terminal_width())}\n\nFolder: {folder.path}{plot}"))
    if not any(trial.is_final for trial in result.trials):
        if any(trial.outcome is Outcome.FAILED for trial in result.trials):
            raise ServerError(f"The server failed or refused in every trial. Its logs are in {folder.path}.")
        raise InputError("Every request of every trial was refused.")
