"""`import batchscope`, and the notebooks that use it."""

import ast
import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from msgspec import structs

import batchscope
from batchscope.api.options import SweepOptions, TuneOptions
from batchscope.records.settings import EngineSettings, LoadSettings
from batchscope.runtime import run_network_loop
from tests.support.notebooks import NOTEBOOKS, executed
from tests.support.records import triton_line

ROOT = Path(__file__).parents[2]
RUN = Path(__file__).parents[1] / "data" / "run-v1"


def test_every_setting_is_a_typed_keyword():
    keys = {field.encode_name for kind in (EngineSettings, LoadSettings) for field in structs.fields(kind)}
    assert set(SweepOptions.__annotations__) == keys
    assert set(TuneOptions.__annotations__) == keys - {"search", "stall_after"}


def test_the_public_names_load_only_when_they_are_used():
    check = "import sys, batchscope; sys.exit(any(x in sys.modules for x in ('batchscope.api', 'numpy')))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
    assert all(getattr(batchscope, name) for name in batchscope.__all__)
    assert not hasattr(batchscope, "Subject")


def test_a_run_gives_frames_even_after_a_change_of_folder(starved, monkeypatch, tmp_path):
    monkeypatch.chdir(starved.parent)
    run = batchscope.load(starved.name)
    monkeypatch.chdir(tmp_path)
    assert list(run.levels.concurrency) == [2, 16]
    assert list(run.requests.groupby("level").output_tokens.sum()) == list(run.levels.output_tokens)
    assert run.iterations.scheduled_requests.max() == 4
    assert run.levels.rate.dtype == float
    assert (run.trials.empty, "max_num_tokens" in run.trials, run.recommended) == (True, True, None)


def test_pasted_text_is_read_beside_files():
    Path("t.csv").write_text("concurrency,tokens/s\n1,70\n50,190\n100,191\n")
    run = batchscope.analyze(Path("t.csv"), text=triton_line(used=60))
    (finding,) = run.findings
    assert isinstance(finding, batchscope.Finding)
    assert (finding.cause, finding.at) == ("kv_pool_exhausted", "pasted text:1, iteration 910")
    assert "190 to 191" in " ".join(finding.evidence)
    assert all("max_tokens_in_paged_kv_cache" in x._repr_html_() for x in (run, run.findings, finding))
    with pytest.raises(batchscope.InputError, match="must be files"):
        run.report("a.ipynb")
    with pytest.raises(batchscope.InputError, match=r"no data for the waterfall figure\. Run diagnose sweep"):
        run.figure("waterfall")


def test_a_tune_takes_numpys_values_and_recommends_keywords():
    run = batchscope.tune(
        max_batch_size=np.array([1, 4]), policy="static_batch", concurrency=np.int64(4), osl=4, url=None
    )
    assert run.recommended == {"max_batch_size": 4, "policy": "static_batch"}
    assert list(run.trials.max_batch_size) == [1, 4]
    assert batchscope.load(run.folder).recommended == run.recommended


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batchscope.sweep(concurency=1), "Did you mean concurrency"),
        (lambda: batchscope.sweep(concurrency=[0]), "Bad value for --concurrency"),
        (lambda: batchscope.tune(max_num_tokens=[]), "is empty"),
        (lambda: batchscope.analyze(), "Name a run folder"),
        (lambda: batchscope.analyze(text="hello"), "No server's log line"),
        (lambda: batchscope.analyze(["a"]), "not a list"),
        (lambda: batchscope.compare("a", "b", tolerance=0.05), "Bad term"),
        (lambda: batchscope.load("."), "not a run folder"),
        (lambda: batchscope.load("x" * 300), "name too long"),
        (lambda: batchscope.analyze(text=["a"]), "Bad value for text"),
        (lambda: batchscope.analyze(RUN, concurrency=[1, 4]), "Bad value for concurrency"),
        (lambda: batchscope.tune(launch=["true"]), "Bad value for launch"),
        (lambda: batchscope.tune(launch_timeout=None), "Bad value for launch_timeout"),
        (lambda: batchscope.sweep(out=5), "Expected a path"),
        (lambda: batchscope.sweep(resume="runs/a"), "Bad value for resume"),
        (lambda: batchscope.compare(RUN, RUN, names="ab"), "Bad value for names"),
        (lambda: batchscope.load(RUN).report(None), "Expected a path"),
        (lambda: batchscope.load(RUN).figure("throughput", "0"), "Bad value for index"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(batchscope.InputError, match=message):
        call()


def test_an_interrupt_stops_a_load_that_runs_beside_a_loop():
    ended = threading.Event()

    async def load():
        try:
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(60)
        finally:
            ended.set()

    async def cell():
        with pytest.raises(KeyboardInterrupt):
            run_network_loop(load())

    loop = asyncio.new_event_loop()
    loop.run_until_complete(cell())
    loop.close()
    assert ended.is_set()


@pytest.fixture(scope="module")
def kernel():
    """One for all notebooks, since its imports take as long as a notebook does."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(cwd=ROOT)
    yield manager
    run_sync(manager.shutdown_kernel)()


def test_progress_is_no_error_in_a_notebook_also_from_the_engines_process(kernel, tmp_path):
    cell = nbformat.v4.new_code_cell(
        "from batchscope.engine.server import spawn\n"
        "spawn.notify('ours')\n"
        f"with spawn.spawn_server(spawn.EngineSettings(device='sim'), {str(tmp_path / 'log')!r}): pass"
    )
    client = nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), kernel, coalesce_streams=True)
    (output,) = client.execute().cells[0].outputs
    client.kc.stop_channels()
    assert output.name == "stdout"
    assert output.text.startswith("ours\n") and "Memory budget" in output.text


@pytest.mark.parametrize(
    ("name", "figures", "conclusions"),
    [
        (
            "1-founding-incident",
            5,
            ["is too small", "3 of 80", "13 of 100", "max_kv_tokens=0 has a", "it gives", "better by more"],
        ),
        ("2-your-own-server", 5, ["batch_size_cap", "16 of"]),
        ("3-choose-max-num-tokens", 1, ["max_num_tokens 512</h2>", "max_num_tokens 2,048</h2>"]),
        ("4-the-cache-cliff", 1, ["Nothing holds", "evicts conversations between", "better by more"]),
    ],
)
def test_each_notebook_runs_to_its_conclusions(name, figures, conclusions, kernel, tmp_path):
    assert len(NOTEBOOKS) == 4
    path = ROOT / "notebooks" / f"{name}.ipynb"
    for notebook in (
        executed(path, tmp_path, kernel),
        nbformat.read(path, 4),
    ):  # as it runs, and as it is stored
        code = [cell for cell in notebook.cells if cell.cell_type == "code"]
        statements = [statement for cell in code for statement in ast.parse(cell.source).body]
        assert {type(each) for each in statements} <= {
            ast.Import,
            ast.Assign,
            ast.Expr,
        }  # no logic of its own
        outputs = [output for cell in code for output in cell.outputs]
        assert [output for output in outputs if output.get("name") == "stderr"] == []
        shown = [output.data for output in outputs if "data" in output]
        assert sum("image/png" in each for each in shown) == figures
        pages = "".join(each.get("text/html", "") for each in shown)
        assert [words for words in conclusions if words not in pages] == []
        words = [text for each in (*outputs, *shown) for key, text in each.items() if key.startswith("text")]
        assert re.findall(r"(?<![\w</])/\w+/\S*", " ".join(words)) == []  # no absolute path
    assert path.stat().st_size < 250_000
