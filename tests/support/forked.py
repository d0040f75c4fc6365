"""Run `diagnose` in a process of its own, forked from one that has done the slow imports."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "batchscope.cli.main",
        "batchscope.cli.output",
        "batchscope.workflows.sweep",
        "batchscope.workflows.tuning.tune",
        "batchscope.analysis.report.figures",
    ]
)


def run_forked(arguments, cwd, timeout_s):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        child = _CONTEXT.Process(target=_main, args=(arguments, cwd or Path.cwd(), dict(os.environ), outputs))
        child.start()
        try:
            child.join(timeout_s)
        finally:
            child.kill()
            child.join()
        return subprocess.CompletedProcess(arguments, child.exitcode, *(path.read_text() for path in outputs))


def _main(arguments, cwd, variables, outputs):
    from batchscope.cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = ["diagnose", *arguments]
    main()
