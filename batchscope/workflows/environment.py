"""What a run was measured on. It holds no host name, path or variable: run folders get shared."""

import contextlib
import os
import platform
from importlib import metadata

from batchscope import __version__

_PACKAGES = ("httptools", "uvloop", "locust", "torch", "flashinfer-python")


def describe_environment() -> dict[str, str]:
    found = {
        "batchscope": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpus": str(os.cpu_count()),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
