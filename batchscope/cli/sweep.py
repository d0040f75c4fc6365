"""diagnose sweep"""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import ENGINE_FLAGS, Json, Verbose, option, takes_flags
from batchscope.cli.load_flags import LOAD_FLAGS
from batchscope.errors import InputError, describe


@takes_flags("load_flags", LOAD_FLAGS)
@takes_flags("engine_flags", ENGINE_FLAGS)
def sweep(
    run: Annotated[
        Path | None, typer.Argument(help="With --resume, the run folder.", show_default=False)
    ] = None,
    *,
    load_flags: dict[str, Any],
    scenario: Annotated[
        Path | None, typer.Option(help="A YAML file of settings, or a shipped one's name. Flags override it.")
    ] = None,
    out: Annotated[Path | None, option("The run folder to make.", "runs/DATE-TIME")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with RUN, or --out, or the newest unfinished sweep.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
    engine_flags: dict[str, Any],
) -> None:
    """Load a server at each level, and name the limit that binds.

    Example: diagnose sweep --concurrency 1,50,100
    """
    from batchscope.cli.output import print_json, print_sweep
    from batchscope.loadgen.address import shown_name
    from batchscope.records.run_folder import RunFolder
    from batchscope.records.tune import TuneFolder
    from batchscope.workflows import sweep as workflow
    from batchscope.workflows.outcome import Sweep
    from batchscope.workflows.resume import settle_sweep

    def show(result: Sweep, error: BaseException | None = None) -> None:
        if as_json:
            ended = {"error": describe(error)} if error else {}
            print_json(result.analysis, run_folder=str(result.folder), **ended)
        else:
            print_sweep(result.caption, result.analysis, result.folder, verbose=verbose)

    if run and not (resume and out is None):
        raise InputError("sweep takes one folder, after --resume or --out. Levels have no spaces: 1,50,100.")
    if run and not RunFolder(run).exists():
        hint = " A tune goes on when its command is run again." * TuneFolder(run).exists()
        raise InputError(f"{shown_name(str(run))} is not a sweep's run folder.{hint}")
    settled, out = settle_sweep(scenario, load_flags, engine_flags, run or out, resume=resume)
    show(workflow.sweep(settled, out, resume=resume, on_early_end=show))
