"""Run `diagnose` as a user would, and print tables as the docs hold them."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any


def diagnose(*arguments: str) -> Any:
    """What it prints with --json."""
    done = subprocess.run([sys.executable, "-m", "batchscope", *arguments, "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def sweep(*arguments: str) -> Any:
    with tempfile.TemporaryDirectory() as out:
        return diagnose("sweep", "--out", out, *arguments)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
