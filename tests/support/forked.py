"""Run `diagnose` in a process of its own, forked from one that has done the slow imports."""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.plots import NO_PLOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "batchscope.cli.main",
        "batchscope.cli.output",
        "batchscope.engine.server.app",
        "batchscope.workflows.follow",
        "batchscope.workflows.scenario",
        "batchscope.workflows.sweep",
        "batchscope.workflows.tuning.tune",
        "scipy.optimize",
        "tests.support.forked",
        "typer._adapters",  # which loads pydantic at the first flag; a release without it is passed over
    ]
)


class Forked:
    """Like a `subprocess.Popen` with three pipes of text."""

    def __init__(self, arguments, *, cwd=None, env=None, limits=None, plots=False):
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = (
            _CONTEXT.Pipe(duplex=False) for _ in range(3)
        )
        surroundings = cwd or Path.cwd(), dict(env or os.environ), limits or {}, (stdin, stdout, stderr)
        self._child = _CONTEXT.Process(target=_main, args=(arguments, plots, *surroundings))
        with stdin, stdout, stderr, to_stdin, from_stdout, from_stderr:
            self._child.start()
            self.stdin = os.fdopen(os.dup(to_stdin.fileno()), "w")
            self.stdout, self.stderr = (os.fdopen(os.dup(end.fileno())) for end in (from_stdout, from_stderr))
        self.args, self.pid = arguments, self._child.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        for stream in (self.stdin, self.stdout, self.stderr):
            stream.close()

    @property
    def returncode(self):
        return self._child.exitcode

    def wait(self, timeout=None):
        self._child.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, input=None, timeout=None):
        with ThreadPoolExecutor() as pool:
            outputs = [pool.submit(stream.read) for stream in (self.stdout, self.stderr)]
            try:
                with self.stdin:
                    self.stdin.write(input or "")
            except BrokenPipeError:
                pass
            try:
                self.wait(timeout)
            finally:
                self.kill()
        return tuple(output.result() for output in outputs)

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._child.terminate()

    def kill(self):
        self._child.kill()


def _main(arguments, plots, cwd, variables, limits, pipes):
    from batchscope.analysis.report import figures
    from batchscope.cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    for descriptor, pipe in enumerate(pipes):
        with pipe:
            os.dup2(pipe.fileno(), descriptor)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    for kind, most in limits.items():
        resource.setrlimit(kind, (most, most))
    if not plots:
        figures.throughput = NO_PLOT
    sys.argv = ["diagnose", *arguments]
    main()
