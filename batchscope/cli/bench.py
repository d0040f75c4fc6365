"""diagnose bench"""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import ENGINE_FLAGS, Json, Replace, option, takes_flags
from batchscope.cli.load_flags import LOAD_FLAGS
from batchscope.errors import InputError

_LENGTH_FLAGS = {
    key: LOAD_FLAGS[key]
    for key in ("isl", "osl", "prefix_tokens", "prefixes", "turns", "think_time", "dataset")
}
# trtllm-bench's names for our flags and their values.
_SPELLINGS = {
    "num_requests": "requests",
    "kv_cache_free_gpu_mem_fraction": "kv-fraction",
    "scheduler_policy": "policy",
    "enable_chunked_context": "chunked-prefill",
    "disable_chunked_context": "no-chunked-prefill",
    "target_input_len": "target-len",
    "target_output_len": "target-len",
    "pp": "tp",
    "ep": "tp",
    "beam_width": "tp",
    "extra_llm_api_options": "unsupported",
    "engine_dir": "unsupported",
    "request_json": "unsupported",
    "model_path": "model",
    "pytorch": "native",
    "_autodeploy": "autodeploy",
}
_WITH_UNDERSCORES = "max_batch_size max_num_tokens max_seq_len eos_id report_json output_json iteration_log"
_SPELLINGS |= {name: name.replace("_", "-") for name in _WITH_UNDERSCORES.split()}
_ENGINE_FLAGS = {
    key: flag for key, flag in ENGINE_FLAGS.items() if key not in ("frontend_limit", "stall_after")
}


def _respell(name: str) -> str:
    return _SPELLINGS.get(name, name)


CONTEXT = {"token_normalize_func": _respell}


@takes_flags("length_flags", _LENGTH_FLAGS)
@takes_flags("engine_flags", _ENGINE_FLAGS)
def bench(
    *,
    mode: Annotated[str, typer.Argument(hidden=True, metavar="throughput")] = "throughput",
    requests: Annotated[
        int,
        typer.Option(
            min=0, max=10**7, show_default=False, help="[default: the dataset; else 100, or 5 a client]"
        ),
    ] = 0,
    concurrency: Annotated[int | None, option("Requests in the engine at once.", "all")] = None,
    length_flags: dict[str, Any],
    seed: Annotated[int, typer.Option(help="Chooses the made-up prompts and lengths.")] = 0,
    warmup: Annotated[int, typer.Option(min=0, max=10**5, help="Short requests before the timing.")] = 2,
    eos_id: Annotated[int | None, option("A token that ends a reply.", "none, so lengths are exact")] = None,
    max_seq_len: Annotated[int | None, typer.Option(min=1, help="Refuse longer requests.")] = None,
    compare: Annotated[
        list[str] | None,
        option(
            "Also run with these engine flags changed, as in quant=fp8,no-overlap. Repeat it for more runs.",
            None,
            "KEY=VALUE,...",
        ),
    ] = None,
    streaming: Annotated[bool, typer.Option("--streaming", help="Also print TTFT and TPOT.")] = False,
    report_json: Annotated[Path | None, typer.Option(help="Write what --json prints to this file.")] = None,
    output_json: Annotated[
        Path | None, typer.Option(help="Write each run's output tokens to this file.")
    ] = None,
    iteration_log: Annotated[
        Path | None, typer.Option(help="Append a line for each step to this file.")
    ] = None,
    replace: Replace = False,
    as_json: Json = False,
    tp: Annotated[list[int] | None, typer.Option(hidden=True)] = None,
    target_len: Annotated[int | None, typer.Option(hidden=True)] = None,
    unsupported: Annotated[str | None, typer.Option(hidden=True)] = None,
    engine_flags: dict[str, Any],
) -> None:
    """Measure the built-in engine in-process, as trtllm-bench throughput does.

    That tool's spellings work too: `throughput`, --num_requests, --max_batch_size, --max_num_tokens,
    --max_seq_len, --eos_id, --model_path, --kv_cache_free_gpu_mem_fraction, --scheduler_policy,
    --enable_chunked_context, --disable_chunked_context, --report_json, --output_json, --iteration_log, and
    --backend pytorch or _autodeploy. Its --tp, --pp, --ep and --beam_width must be 1, and --target_input_len
    and --target_output_len are not used.

    Example: diagnose bench --requests 100 --compare max-batch-size=16
    """
    from batchscope.cli.bench_output import Files, report
    from batchscope.records.settings import EngineSettings, LoadSettings
    from batchscope.terminal import notify
    from batchscope.workflows import bench as workflow
    from batchscope.workflows.scenario import with_changes, with_flags

    if mode != "throughput":
        raise InputError(f"bench takes no argument {mode!r}. It has only trtllm-bench's throughput mode.")
    if any(size != 1 for size in tp or []):
        raise InputError(
            "The engine runs on one device with one beam: --tp, --pp, --ep and --beam_width must be 1."
        )
    if unsupported:
        raise InputError(
            "--extra_llm_api_options, --engine_dir and --request_json have no counterpart here. "
            "Give engine settings as flags: see --help."
        )
    if target_len:
        notify("--target_input_len and --target_output_len are not used: no limit is tuned from them.")
    base = with_flags(EngineSettings(), engine_flags)
    variants = [
        ("base", base),
        *((changes, with_changes(base, changes, _respell)) for changes in compare or []),
    ]
    load = workflow.BenchLoad(
        lengths=with_flags(LoadSettings(), length_flags | {"seed": seed}),
        requests=requests,
        clients=max(0, concurrency or 0),
        warmup=warmup,
        eos_id=eos_id,
        max_seq_len=max_seq_len,
    )
    files = Files(report=report_json, tokens=output_json, log=iteration_log)
    engines_files = [file for _, settings in variants for file in settings.files]
    files.check([load.lengths.dataset, *engines_files], replace=replace)
    labels = [label for label, _ in variants]
    report(workflow.bench(variants, load), labels, files, as_json=as_json, streaming=streaming)
