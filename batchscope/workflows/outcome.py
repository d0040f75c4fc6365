"""A sweep's run folder, from claiming it to what is concluded from it, however the sweep ends."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from batchscope.analysis.stats.curve import Series
from batchscope.errors import BatchscopeError, ServerError
from batchscope.loadgen.address import key_variable
from batchscope.loadgen.secrecy import HIDDEN
from batchscope.records import stored
from batchscope.records.run_folder import RunFolder
from batchscope.terminal import notify
from batchscope.workflows.analyze import Analysis, analyze, is_unfinished


@dataclass(frozen=True)
class Sweep:
    folder: Path
    caption: str
    analysis: Analysis


OnEarlyEnd = Callable[[Sweep, BaseException], None]  # gets what was measured, and what ended the sweep


@contextlib.contextmanager
def claim_folder(
    out: Path | None, *, resume: bool = False, on_early_end: OnEarlyEnd | None = None, is_trial: bool = False
) -> Iterator[RunFolder]:
    run = RunFolder.create(out, resume=resume)
    with stored.locked(run.path):
        run.drop_half_lines()
        was_there, size = run.exists(), run.requests_bytes
        try:
            yield run
        except BaseException as error:
            if not was_there:
                run.discard_if_unused()
            with contextlib.suppress(BatchscopeError, OSError):  # the first error is the one to tell
                if on_early_end and run.exists() and run.requests_bytes != size:
                    # An interrupt does not wait for the plot, and a full disk has no room for it.
                    on_early_end(conclude(run) if isinstance(error, ServerError) else _read(run), error)
            if run.exists() and not is_trial:  # whose server is gone
                _say_how_to_resume(run)
            raise


def _say_how_to_resume(run: RunFolder) -> None:
    load, levels = run.read_manifest().load, run.read_levels()
    if is_unfinished(run, load, levels):
        # A folder alone sends no key to another machine.
        address = ["--url", load.url] if load.url and key_variable(load) else []
        command = shlex.join(["diagnose", "sweep", "--resume", str(run.path), *address])
        unstored = ["--header"] * bool(load.header) + ["--extra-body"] * (HIDDEN in load.extra_body.values())
        again = f" (with its {' and '.join(unstored)} again)" * bool(unstored)
        notify(f"Levels finished: {len(levels)}. To go on{again}: {command}")


def conclude(run: RunFolder) -> Sweep:
    # matplotlib is slow to load, so it must not come before the first request.
    from batchscope.analysis.report.figures import throughput

    sweep = _read(run)
    findings, levels = sweep.analysis.findings, sweep.analysis.levels or []
    run.write_findings(findings)
    if series := Series.of(levels):
        chart = throughput.draw(series, levels, findings[0], sweep.caption)
        stored.write_whole(run.plot_path, chart.encode("png"))
    return sweep


def _read(run: RunFolder) -> Sweep:
    return Sweep(run.path, run.read_manifest().caption, analyze([run.path]))
