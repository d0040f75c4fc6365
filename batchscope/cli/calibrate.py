"""diagnose calibrate"""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import ENGINE_FLAGS, MODEL_KEYS, Json, takes_flags
from batchscope.errors import InputError
from batchscope.terminal import printable

_FLAGS = {key: ENGINE_FLAGS[key] for key in (*MODEL_KEYS, "tokens_per_block")}
_MOST_SECONDS = 3600
_POOR_FIT = 0.05


@takes_flags("engine_flags", _FLAGS)
def calibrate(
    *,
    out: Annotated[Path, typer.Option(help="The profile to write.")] = Path("profile.yaml"),
    replace: Annotated[bool, typer.Option("--replace", help="Write over that file.")] = False,
    duration: Annotated[float, typer.Option(help="Seconds to spend on timing steps.")] = 90,
    as_json: Json = False,
    engine_flags: dict[str, Any],
) -> None:
    """Measure this machine's step times and memory into a profile for the simulator.

    Nothing else should use the device meanwhile.

    Example: diagnose calibrate --out my-card.yaml
    """
    from batchscope.records.settings import EngineSettings
    from batchscope.workflows import calibrate as workflow
    from batchscope.workflows.scenario import with_flags

    if not 0 < duration <= _MOST_SECONDS:
        raise InputError(f"--duration must be above 0, and at most {_MOST_SECONDS} seconds.")
    done = workflow.calibrate(with_flags(EngineSettings(), engine_flags), duration, out, replace=replace)
    profile = done.profile
    if as_json:
        result = {
            "profile": str(out),
            "device": profile.device,
            "model": profile.model,
            "steps": len(profile.steps),
            "largest_step_tokens": done.largest_step_tokens,
            "mean_fit_error": round(done.mean_fit_error, 4),
            "worst_fit_error": round(done.worst_fit_error, 4),
            "bytes_per_budgeted_token": done.bytes_per_budgeted_token,
        }
        print(json.dumps(result, indent=2))
        return
    source = "from the model's shape" if profile.kind == "cpu" else "measured"
    is_poor, kib = done.mean_fit_error > _POOR_FIT, done.bytes_per_budgeted_token / 1024
    lines = [
        f"{profile.model} on {profile.device}, {profile.dtype}",
        f"  steps   {len(profile.steps)} shapes of up to {done.largest_step_tokens:,} tokens; the quickest "
        f"took {min(step.ms for step in profile.steps):,.1f} ms",
        f"  fit     off by {done.mean_fit_error:.1%} on average, and {done.worst_fit_error:.1%} at worst",
        f"  memory  {kib:,.0f} KiB for each token of max_num_tokens ({source})",
        *["The times are noisy. Stop other work, or give a longer --duration."] * is_poor,
        f"Next: diagnose tune --profile {shlex.quote(str(out))}",
    ]
    print(printable("\n".join(lines)))
