"""The rules of the package's structure."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PARTS = ("loadgen", "engine", "analysis")
DATA = {"batchscope.notebooks", "batchscope.scenarios", "batchscope.scenarios.causes"}
SHARED = {"children", "records", "errors", "extras", "runtime", "terminal"}


@pytest.mark.parametrize("folder", [*PARTS, "batchscope/records", "batchscope/perf"])
def test_imports_point_down(folder):
    sources = [path.read_text() for path in (ROOT / folder).rglob("*.py")]
    imported = {
        name for source in sources for name in re.findall(r"(?:from|import) batchscope\.(\w+)", source)
    }
    assert imported
    assert imported <= SHARED | {Path(folder).name} | ({"perf"} if folder in PARTS else set())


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
