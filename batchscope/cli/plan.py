"""diagnose plan"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import Json, Replace, option, takes_flags
from batchscope.cli.load_flags import LOAD_FLAGS
from batchscope.terminal import notify

_AS_PLANNED = "as it says, or as planned"
# Each name is a field of PlanSettings.
_PLAN_FLAGS: dict[str, tuple[Any, Any]] = {
    "model": (str, option("A name such as Llama-3.3-70B, a hub id, a folder or a config.json.", None)),
    "gpu": (
        str,
        option("h100, h200, b200, a100, l40s..., or a .yaml file of cards.", "in a search, all", "NAME,..."),
    ),
    "tp": (int, option("The GPUs of one replica.", "1; in a search, each that fits")),
    "quant": (str, option("The weights' precision: bf16, fp8, mxfp4, nvfp4 or int4.", "the checkpoint's")),
    "kv_dtype": (str, option("The KV cache's: bf16 or fp8.", "fp8 with fp8 or nvfp4 weights")),
    "expert_parallel": (bool, option("Give each GPU whole experts.", "off")),
    "dp_attention": (bool, option("As that, and each GPU attends for its own requests.", "off")),
    "replicas": (int, option("Copies that share the load.", "1; in a search, as needed")),
    "max_batch_size": (int, option("Most requests in one step.", "1024")),
    "max_num_tokens": (int, option("Most tokens in one step.", "8192")),
    "prefix_hit_rate": (float, option("The share of prompt tokens that are cached.", "by --prefix-tokens")),
    "draft_tokens": (int, option("Speculate so many tokens a step.", "0")),
    "acceptance": (float, option("The chance that each is accepted, given those before it.", None)),
    "price": (str, option("Of one GPU for an hour: 2.5, or h100=2.5,l40s=0.9.", None)),
    "headroom": (float, option("A search meets the SLO at this share more than the rate.", "0.25")),
    "measured": (
        list[str],
        option("Fit to this run, result, table or log. Repeat it for one server's files.", None, "PATH"),
    ),
    "measured_model": (str, option("The model that was measured.", _AS_PLANNED)),
    "measured_gpu": (str, option("Its card.", _AS_PLANNED)),
    "measured_tp": (int, option("Its GPUs.", _AS_PLANNED)),
    "measured_quant": (str, option("Its precision.", _AS_PLANNED)),
    "measured_isl": (int, option("Its prompts' mean length.", _AS_PLANNED)),
    "measured_osl": (int, option("Its replies'.", _AS_PLANNED)),
}
_UNUSED = "As in sweep; a steady state does not depend on it."
_LOAD_FLAGS = {
    "concurrency": (str, option("Clients at each level of a curve.", "1,4,16,64,256", "N,N,...")),
    "rate": (str, option("Requests a second. With --slo, search for what serves them.", None, "R,R,...")),
    "slo": (str, option("Bounds on each request, as in ttft=1s,itl=50ms.", None)),
    "isl": (str, option("Tokens in each prompt: 128, 64-256, lognormal:512,400...", "128", "LENGTH")),
    "osl": (str, option("Tokens in each reply, likewise.", "128", "LENGTH")),
    **{
        name: LOAD_FLAGS[name]
        for name in ("prefix_tokens", "prefixes", "turns", "think_time", "dataset", "arrivals")
    },
    "requests": (int, option("With no other levels, send so many at once.", None)),
    **{name: (LOAD_FLAGS[name][0], option(_UNUSED, None)) for name in ("duration", "warmup", "seed")},
}


@takes_flags("flags", _PLAN_FLAGS)
@takes_flags("load_flags", _LOAD_FLAGS)
def plan(
    *,
    flags: dict[str, Any],
    load_flags: dict[str, Any],
    scenario: Annotated[
        Path | None, typer.Option(help="A YAML file, for its load. Flags override it.")
    ] = None,
    out: Annotated[
        Path | None, option("Also write a .html or .md report, with a plot.", None, "FILE")
    ] = None,
    replace: Replace = False,
    as_json: Json = False,
) -> None:
    """Predict a deployment's curve, or find the cheapest one for a rate and an SLO. It needs no GPU.

    Example: diagnose plan --model Llama-3.3-70B --rate 40 --isl 1000 --osl 250 --slo ttft=1s,itl=50ms
    """
    import msgspec

    from batchscope.analysis.planning import page
    from batchscope.analysis.report.text import to_text
    from batchscope.cli.output import terminal_width
    from batchscope.workflows.destination import Destination
    from batchscope.workflows.planning import plan as workflow

    to = Destination.choose(out, None, workflow.FORMATS, replace=replace) if out else None
    if to:
        to.check_beside_json(as_json)
    settings, load = workflow.settle_plan(scenario, flags, load_flags)
    result = workflow.plan(settings, load)
    if to:
        workflow.write(result, to, settings.measured)
    if as_json:
        print(json.dumps(msgspec.to_builtins(result), indent=2))
    elif not to or to.path:
        print(to_text(page.opening(result) + page.details(result), terminal_width()))
    if to and to.path:
        notify(f"Wrote {to.path}.")
