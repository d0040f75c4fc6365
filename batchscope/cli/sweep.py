"""diagnose sweep"""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import Json, given, option, takes_engine_flags
from batchscope.records.choices import WireProtocol
from batchscope.terminal import printable

_BY_DEVICE = "128; 32 on a CPU engine"


@takes_engine_flags
def sweep(
    *,
    concurrency: Annotated[
        str | None, option("Clients at each level.", "1,50,100", metavar="N,N,...")
    ] = None,
    url: Annotated[
        str | None, option("Your server. --model then names its model.", "the built-in engine")
    ] = None,
    protocol: Annotated[
        WireProtocol | None,
        option("The wire format.", "detected"),
    ] = None,
    isl: Annotated[int | None, option("Tokens in each prompt.", _BY_DEVICE)] = None,
    osl: Annotated[int | None, option("Tokens in each reply.", _BY_DEVICE)] = None,
    requests: Annotated[
        int | None, option("Measured requests a level.", "3 a client; 2 on a CPU engine")
    ] = None,
    warmup: Annotated[
        int | None, option("Short requests before each level; 0 for none.", "1 a client")
    ] = None,
    duration: Annotated[float | None, option("Start requests for this many seconds a level.", None)] = None,
    timeout: Annotated[float | None, option("Seconds until a request counts as failed.", "600")] = None,
    seed: Annotated[int | None, option("Chooses the prompts.", "0")] = None,
    scenario: Annotated[Path | None, typer.Option(help="A YAML file of settings. Flags override it.")] = None,
    out: Annotated[Path | None, option("The run folder to make.", "runs/DATE-TIME")] = None,
    as_json: Json = False,
    engine_flags: dict[str, Any],
) -> None:
    """Load a server at each level of concurrency, and name the limit that binds.

    Example: diagnose sweep --concurrency 1,50,100
    """
    from batchscope.cli.output import print_json, print_text
    from batchscope.workflows import sweep as workflow
    from batchscope.workflows.scenario import settle

    load_flags = given(
        concurrency=concurrency,
        url=url,
        protocol=protocol,
        isl=isl,
        osl=osl,
        requests=requests,
        warmup=warmup,
        duration=duration,
        timeout=timeout,
        seed=seed,
    )
    result = workflow.sweep(settle(scenario, load_flags, engine_flags), out)
    if as_json:
        print_json(result.analysis, run_folder=str(result.folder))
        return
    print(printable(f"\n{result.caption}\n"))
    print_text(result.analysis)
    print(printable(f"\nRun folder: {result.folder}"))
