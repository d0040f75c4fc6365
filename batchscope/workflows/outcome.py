"""A sweep's run folder, from claiming it to what is concluded from it, however the sweep ends."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from batchscope.analysis.curve import Series
from batchscope.errors import BatchscopeError
from batchscope.records import stored
from batchscope.records.run_folder import RunFolder
from batchscope.terminal import notify
from batchscope.workflows.analyze import Analysis, analyze


@dataclass(frozen=True)
class Sweep:
    folder: Path
    caption: str
    analysis: Analysis


OnEarlyEnd = Callable[[Sweep, BaseException], None]  # gets the finished levels, and what ended the sweep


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
            levels = len(run.read_levels())
            if on_early_end and levels and run.requests_bytes != size:
                with contextlib.suppress(BatchscopeError, OSError):  # the first error is the one to tell
                    on_early_end(_read(run), error)
            if run.exists() and not is_trial:  # whose server is gone
                command = f"diagnose sweep --resume {shlex.quote(str(run.path))}"
                notify(f"Levels finished: {levels}. To go on: {command}")
            raise


def conclude(run: RunFolder) -> Sweep:
    # matplotlib is slow to load, so it must not come before the first request.
    from batchscope.analysis.figures import throughput

    sweep = _read(run)
    findings, levels = sweep.analysis.findings, sweep.analysis.levels or []
    run.write_findings(findings)
    if series := Series.of(levels):
        chart = throughput.draw(series, levels, findings[0], sweep.caption)
        stored.write_whole(run.plot_path, chart.encode("png"))
    return sweep


def _read(run: RunFolder) -> Sweep:
    return Sweep(run.path, run.read_manifest().caption, analyze([run.path]))
