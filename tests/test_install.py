"""A user's install, with no PyTorch and away from the checkout. `make test-install` runs this."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.floors import floors
from tests.support.uv_install import uv_install

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[1]
VARIABLES = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
SMALL = ("--isl", 8, "--osl", 4)


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=VARIABLES)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a repository of its own."""
    folder = tmp_path_factory.mktemp("source") / "batchscope"
    unwanted = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=unwanted)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), (*identity, "commit", "--message", "source")):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def lowest(tmp_path_factory):
    (path := tmp_path_factory.mktemp("floors") / "floors.txt").write_text(floors())
    return path


@pytest.fixture(scope="module")
def environment(source, lowest, tmp_path_factory):
    """With the lowest declared version of each dependency, which pip would take longer to install."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    wanted = f"--requirement={source / 'pyproject.toml'}"
    assert uv_install(f"--python={folder}", f"--constraint={lowest}", wanted) == 0
    return folder / "bin"


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, source, environment, lowest, tmp_path_factory):
    what = f"git+{source.as_uri()}"
    if request.param == "wheel":  # build makes the sdist, and the wheel from that
        run(sys.executable, "-m", "build", "--outdir", dist := tmp_path_factory.mktemp("dist"), source)
        (what,) = dist.glob("*.whl")
    pip = (sys.executable, "-m", "pip", "--python", environment / "python")
    run(*pip, "install", "--quiet", "--no-compile", "--constraint", lowest, what)
    yield environment
    run(*pip, "uninstall", "--yes", "batchscope")


def test_the_main_job_then_analyze_and_report(installed, tmp_path):
    def diagnose(*arguments):
        return json.loads(run(installed / "diagnose", *arguments, "--json", cwd=tmp_path))

    find = "import importlib.util as u; print(u.find_spec('torch'), u.find_spec('batchscope').origin)"
    assert run(installed / "python", "-c", find, cwd=tmp_path).startswith(f"None {installed.parent}")
    swept = diagnose("sweep", "--concurrency", "1,4", *SMALL, "--out", "run")
    assert (swept["simulated"], [level["completed"] for level in swept["levels"]]) == (True, [8, 12])
    assert diagnose("analyze", "run")["findings"] == swept["findings"]
    diagnose("report", "run", "--out", "report.html")
    assert swept["findings"][0]["cause"] in (tmp_path / "report.html").read_text()

    starved = diagnose("tune", "--scenario", "kv-cap", "--max-num-tokens", 4096, "--requests", 100)
    assert starved["trials"][0]["limit"] == "kv_pool_exhausted"


def test_a_missing_extra_is_to_be_installed_from_the_same_source(installed, tmp_path):
    command = [installed / "diagnose", "sweep", "--url", "grpc://127.0.0.1:1"]
    said = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=VARIABLES).stderr
    assert re.search(r"pip install '(/\S+\.whl\[triton\]|batchscope\[triton\] @ git\+file://\S+)'", said)


def test_init_gives_every_shipped_file_and_locust_runs_its_own(installed, tmp_path):
    written = json.loads(run(installed / "diagnose", "init", "--json", cwd=tmp_path))["written"]
    ours = [path for name in ("scenarios", "notebooks", "monitoring") for path in (ROOT / name).rglob("*.*")]
    wanted = {
        path.relative_to(ROOT) for path in ours if path.suffix in (".py", ".yaml", ".ipynb", ".yml", ".json")
    }
    assert set(map(Path, written)) == {path for path in wanted if ".ipynb_checkpoints" not in path.parts}
    load = ("--scenario", "scenarios/two-clients.yaml", "--requests", 4, *SMALL, "--out", "run")
    run(installed / "locust", "-f", "scenarios/llm.py", "--headless", *load, cwd=tmp_path)
    assert (tmp_path / "run" / "findings.json").exists()
