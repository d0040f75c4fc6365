"""diagnose sweep"""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import ENGINE_FLAGS, Json, option, takes_flags
from batchscope.cli.load_flags import LOAD_FLAGS


@takes_flags("load_flags", LOAD_FLAGS)
@takes_flags("engine_flags", ENGINE_FLAGS)
def sweep(
    *,
    load_flags: dict[str, Any],
    scenario: Annotated[Path | None, typer.Option(help="A YAML file of settings. Flags override it.")] = None,
    out: Annotated[Path | None, option("The run folder to make.", "runs/DATE-TIME")] = None,
    as_json: Json = False,
    engine_flags: dict[str, Any],
) -> None:
    """Load a server at each level, and name the limit that binds.

    Example: diagnose sweep --concurrency 1,50,100
    """
    from batchscope.cli.output import print_json, print_sweep
    from batchscope.workflows import sweep as workflow
    from batchscope.workflows.scenario import settle

    result = workflow.sweep(settle(scenario, load_flags, engine_flags), out)
    if as_json:
        print_json(result.analysis, run_folder=str(result.folder))
    else:
        print_sweep(result.caption, result.analysis, result.folder)
