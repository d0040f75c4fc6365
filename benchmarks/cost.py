"""What a whole process costs, start-up and children included."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    start_s: float  # Unix time
    cpu_s: float
    wall_s: float
    peak_mb: float
    output: bytes


def run_python(arguments: list[str]) -> Cost:
    start_s = time.time()
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"This failed: python {' '.join(arguments)}")
    return Cost(
        start_s, usage.ru_utime + usage.ru_stime, time.time() - start_s, usage.ru_maxrss / 1e3, output
    )
