"""The rules of the package's structure."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = ("loadgen", "engine", "analysis")
DATA = {
    "batchscope.monitoring",
    "batchscope.notebooks",
    "batchscope.scenarios",
    "batchscope.scenarios.causes",
}


def test_every_package_is_listed_for_the_wheel():
    found = {
        ".".join(("batchscope", *path.parent.relative_to(ROOT).parts)).replace(
            "batchscope.batchscope", "batchscope"
        )
        for top in (*PARTS, "batchscope")
        for path in (ROOT / top).rglob("__init__.py")
    }
    assert found | DATA == set(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    )
