"""Locust as users run it. It patches its process, so tests do not import it."""

import contextlib
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import plots

LOCUSTFILE = Path(__file__).parents[2] / "scenarios" / "llm.py"
WITHOUT_PLOTS = Path(plots.__file__).read_text() + (
    "\nimport batchscope.analysis.report.figures as f; f.throughput = NO_PLOT\n"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def locust(*flags, before=WITHOUT_PLOTS, **options):
    """Runs the shipped locustfile, with these lines before it."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with tempfile.TemporaryDirectory() as folder:
        (edited := Path(folder, "edited.py")).write_text(before + LOCUSTFILE.read_text())
        command = [sys.executable, "-m", "locust", "-f", edited if before else LOCUSTFILE, "--only-summary"]
        words = list(map(str, (*command, *flags)))
        with subprocess.Popen(words, text=True, start_new_session=True, **streams | options) as process:
            try:
                yield process
            finally:
                process.terminate()
