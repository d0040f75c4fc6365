import json
import shutil

import pytest

import batchscope
from tests.support.in_process import on_virtual_clock

HOSTILE = (
    "=cmd|<script>document.title='owned'</script><img src=x onerror=alert(1)> [a](http://e.test) **b** `c`` "
    "$\\bad{d}$ @user #12 :smile: \x1b[31m{{7*7}} \u202e\n# e"
)
SHORT = {"device": "sim", "concurrency": [2, 16], "requests": 32, "isl": 40, "osl": 8, "tokens_per_block": 16}


def swept(out, **engine):
    with on_virtual_clock():
        return batchscope.sweep(slo="ttft=100ms,itl=50ms", out=out, **SHORT, **engine).folder


@pytest.fixture(scope="session")
def starved(tmp_path_factory):
    """Four requests fit its pool."""
    return swept(tmp_path_factory.mktemp("runs") / "starved", max_kv_tokens=192)


@pytest.fixture(scope="session")
def fixed(tmp_path_factory):
    return swept(tmp_path_factory.mktemp("runs") / "fixed")


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "tuned"
    return batchscope.tune(
        max_num_tokens=[64, 2048], concurrency=8, requests=32, isl=300, osl=10, profile="a100", out=out
    ).folder


def edit_lines(path, change):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(change(record) or record) + "\n" for record in records))


@pytest.fixture
def copy_of(tmp_path):
    def copy(folder, name, *, level=None, load=None):
        run = shutil.copytree(folder, tmp_path / name)
        edit_lines(run / "levels.jsonl", level or (lambda _: None))
        manifest = json.loads((run / "run.json").read_text())
        manifest["load"] |= load or {}
        (run / "run.json").write_text(json.dumps(manifest))
        return run

    return copy


@pytest.fixture
def hostile(starved, copy_of):
    """With such text wherever a user or a server can put some."""
    run = copy_of(
        starved, "<b>'run\" $x$ *y*\n%%bash", load={"model": HOSTILE, "dataset": HOSTILE.replace("/", "")}
    )
    manifest = json.loads((run / "run.json").read_text()) | {"caption": HOSTILE, "description": HOSTILE}
    manifest["engine_info"] |= {"model": HOSTILE, "device_name": HOSTILE}
    (run / "run.json").write_text(json.dumps(manifest))
    edit_lines(
        run / "requests.jsonl", lambda x: x["client"] == 0 and x | {"failure": "http_error", "error": HOSTILE}
    )
    return run


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
