"""diagnose init"""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from batchscope.cli.flags import Json
from batchscope.terminal import printable


def init(
    folder: Annotated[Path, typer.Argument(help="Where scenarios/, notebooks/ and monitoring/ go.")] = Path(),
    replace: Annotated[
        bool, typer.Option("--replace", help="Write over files that you have changed.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write the Locust file, scenarios, notebooks, alert rules and a dashboard.

    Example: diagnose init load-tests
    """
    from batchscope.workflows.shipped import copy_to

    written, kept = copy_to(folder, replace=replace)
    if as_json:
        print(json.dumps({"written": list(map(str, written)), "kept": list(map(str, kept))}, indent=2))
        return
    scenarios, notebooks, monitoring = (
        shlex.quote(str(folder / name)) for name in ("scenarios", "notebooks", "monitoring")
    )
    lines = [
        f"Wrote {len(written)} files in {scenarios}, {notebooks} and {monitoring}.",
        *(f"Kept {path}, which differs from the shipped one. --replace writes over it." for path in kept),
        f"Next: locust -f {scenarios}/llm.py, or jupyter lab {notebooks}",
    ]
    print(printable("\n".join(lines)))
