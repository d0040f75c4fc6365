"""A sweep that ends early keeps what it measured, and goes on from there."""

import asyncio
import contextlib
import json
import resource
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from aiohttp import web

import batchscope
from batchscope.errors import InputError, ServerError
from batchscope.records import stored
from batchscope.records.run_folder import RunFolder
from batchscope.runtime import run_network_loop
from batchscope.signals import termination_as_interrupt
from tests.support import in_process
from tests.support.processes import diagnose, has_ended, start, wait_until
from tests.support.servers import Completions, answering, serving

pytestmark = pytest.mark.usefixtures("without_plots")

LOAD = {"concurrency": [1, 2, 3], "requests": 6, "warmup": 0, "isl": 4, "osl": 3}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@contextlib.contextmanager
def start_sweep(run):
    """Gives the process once its first level is stored and its second, of many seconds, is under way."""
    load = ["--device", "sim", "--concurrency", "100,1", "--requests", "100", "--isl", "8", "--osl", "12"]
    with start("sweep", *load, "--out", run, "--json") as process:
        wait_until(lambda: RunFolder(run).count_requests() > 101)
        yield process


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_stops_the_engine_and_loses_nothing(tmp_path, sent, status):
    with start_sweep(run := tmp_path / "runs" / "first") as process:
        children = psutil.Process(process.pid).children(recursive=True)
        with pytest.raises(InputError, match="written by another process"):
            batchscope.sweep(out=run, resume=True)
        process.send_signal(sent)
        printed, errors = process.communicate(timeout=30)
    assert (process.returncode, len(children), "Traceback" in errors) == (status, 2, False)
    wait_until(lambda: all(map(has_ended, children)))
    opened = batchscope.load(run)
    assert (list(opened.levels.unfinished), "unfinished" in opened.findings[0].summary) == (
        [False, True],
        True,
    )
    if sent != signal.SIGKILL:
        assert (len(json.loads(printed)["levels"]), f"--resume {run}" in errors) == (2, True)
        return

    before, first = lines_of(run / "requests.jsonl"), lines_of(run / "levels.jsonl")
    for name in ("requests", "levels", "iterations"):  # as if the kill had come in mid-write
        with (run / f"{name}.jsonl").open("a") as file:
            file.write('{"level": 1, "cli')
    batchscope.load(run).report(tmp_path / "before.csv")
    with in_process.on_virtual_clock():
        result = in_process.diagnose_json("sweep", "--resume", cwd=tmp_path)
    assert [(level["concurrency"], level["completed"]) for level in result["levels"]] == [
        (100, 100),
        (1, 100),
    ]
    assert (result["levels"][:1], "unfinished" in result["findings"][0]["summary"]) == (first, False)
    after = lines_of(run / "requests.jsonl")
    assert (after[:100] + lines_of(run / "unfinished.jsonl"), len(after)) == (before, 200)
    assert len(batchscope.load(run).iterations) > 0


@contextlib.contextmanager
def files_limited_to(size_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_named_and_leaves_whole_records(virtual_clock, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # which would be cut short too
    with serving(*Completions(token_s=0).routes) as url:
        load = ("--url", url, "--concurrency", "1,2,3", "--requests", 10, "--isl", 4, "--osl", 2)
        with files_limited_to(6000):
            done = in_process.diagnose("sweep", *load, "--out", tmp_path, "--json")
        assert (done.returncode, "Traceback" in done.stderr) == (2, False)
        assert json.loads(done.stdout)["error"].endswith("requests.jsonl: File too large.")
        assert 10 <= len(lines_of(tmp_path / "requests.jsonl")) < 20
        assert list(batchscope.load(tmp_path).levels.unfinished) == [False, True]
        assert list(batchscope.sweep(out=tmp_path, resume=True).levels.completed) == [10] * 3


def test_a_file_that_cannot_be_replaced_whole_stays_as_it_was(tmp_path):
    stored.write_json(path := tmp_path / "run.json", "before")
    (tmp_path / ".run.json.part").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left on device: .*/run\.json"):
        stored.write_json(path, "after")
    assert (json.loads(path.read_text()), list(tmp_path.iterdir())) == ("before", [path])


class Failing(Completions):
    """It fails from its seventh request on, until it is mended."""

    is_mended = False

    async def complete(self, request):
        if len(self.bodies) >= 6 and not self.is_mended:
            return web.Response(status=500, text="down")
        return await super().complete(request)


@pytest.fixture
def clock(request):
    return request.getfixturevalue(getattr(request, "param", "virtual_clock"))


@pytest.fixture
def broken(clock, tmp_path):
    """A server, and a run of it that has its first level."""
    server = Failing(token_s=0)
    with serving(*server.routes) as url:
        with pytest.raises(ServerError, match="HTTP 500"):
            batchscope.sweep(url=url, out=tmp_path, seed=1, header={"X-Team": "a"}, **LOAD)
        server.is_mended = True
        yield server, {"out": tmp_path, "resume": True, "header": {"X-Team": "a"}}


@pytest.mark.parametrize(
    ("driver", "clock"),
    [({}, "virtual_clock"), ({"driver": "locust", "processes": 1}, "shared_clock")],
    ids=["asyncio", "locust"],
    indirect=["clock"],
)
def test_a_resumed_sweep_sends_a_check_and_what_is_left_and_no_prompt_again(broken, driver):
    server, again = broken
    run = batchscope.sweep(**again, **driver, concurrency=[1, 2, 4])
    assert (list(run.levels.concurrency), list(run.levels.failed)) == ([1, 2, 4], [0, 0, 0])
    sent = len(server.bodies)
    assert len({body["prompt"] for body in server.bodies}) == sent in (24, 30)  # with one check, or two
    assert (len(batchscope.sweep(**again).levels), len(server.bodies)) == (3, sent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"isl": 5}, "was run with --isl 4, not 5"),
        ({"stream": False}, "was run with --stream True, not False"),
        ({"concurrency": [2, 3]}, "has finished --concurrency 1, so"),
        ({"rate": [1, 2]}, "has finished --concurrency 1, so"),
        ({"header": None}, "Give them again with --header: X-Team"),
        ({"resume": False}, "is not empty.*diagnose sweep --resume"),
    ],
)
def test_another_sweep_is_not_mixed_into_the_folder(broken, tmp_path, change, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        batchscope.sweep(**broken[1] | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_nor_is_another_server(broken):
    with serving(*Completions(owner="vllm").routes) as url, pytest.raises(InputError, match="is now vllm"):
        batchscope.sweep(**broken[1], url=url)


def stating(cap):
    return web.get(
        "/props", answering(body=json.dumps({"total_slots": cap, "default_generation_settings": {}}))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"model": {"id": "other"}}, "the served model was m, and is now other"),
        ({"model": {"root": "org/other"}}, "the checkpoint behind the served model has changed"),
        ({"prompt": "Edited"}, "the dataset has changed"),
        ({"body": {"grammar": "another"}}, "--extra-body's grammar has changed"),
        ({"stated": 8}, "max_batch_size was 2, and is now 8"),
        ({"slots": 8}, r"at 6 clients, mean latency was \d+ ms, and is now"),
    ],
)
def test_what_would_make_the_levels_unlike_is_named(virtual_clock, tmp_path, change, message):
    def sweep(levels, *, slots=2, stated=2, model=None, prompt="Hello", body=None):
        (dataset := tmp_path / "d.jsonl").write_text(json.dumps({"prompt": prompt}))
        listed = {"id": "m", "root": "org/m", "owned_by": "llamacpp"} | (model or {})
        listing = web.get("/v1/models", answering(body=json.dumps({"data": [listed]})))
        with serving(listing, Completions(slots, token_s=0.02).routes[1], stating(stated)) as url:
            load = {
                "dataset": dataset,
                "osl": 3,
                "requests": 12,
                "extra_body": body or {"grammar": "a grammar"},
            }
            return batchscope.sweep(url=url, out=tmp_path / "run", resume=True, concurrency=levels, **load)

    folder = sweep([6]).folder
    if message is None:
        assert list(sweep([6, 8]).levels.concurrency) == [6, 8]
        return
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match=message):
        sweep([6, 8], **change)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_server_that_now_wants_a_key_is_not_taken_for_another(tmp_path):
    with serving(*Completions(token_s=0, owner="vllm").routes) as url:
        batchscope.sweep(url=url, out=tmp_path, **LOAD | {"concurrency": 1})
    locked = web.get("/v1/models", answering(401)), web.get("/v2/health/ready", answering())
    with serving(*locked) as url, pytest.raises(InputError, match="refuses our key"):
        batchscope.sweep(url=url, out=tmp_path, resume=True, concurrency=[1, 2])


def test_a_search_goes_on_from_its_levels(virtual_clock, tmp_path):
    server = Failing(token_s=0.05)  # instant replies can make a level invalid, which ends a search
    with serving(*server.routes, web.get("/metrics", answering(404))) as url:
        search = LOAD | {"concurrency": [1, 4], "search": "slo", "slo": "latency=60s"}
        with pytest.raises(ServerError):
            batchscope.sweep(url=url, out=tmp_path, resume=True, **search)
        server.is_mended = True
        assert list(batchscope.sweep(out=tmp_path, resume=True).levels.concurrency) == [1, 2, 4, 4]


def test_a_stored_run_of_the_first_format_takes_another_level(virtual_clock, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "run-v1", run := tmp_path / "run")
    assert list(batchscope.sweep(out=run, resume=True, concurrency=[1, 6, 2]).levels.concurrency) == [1, 6, 2]


def test_there_must_be_something_to_resume(tmp_path):
    for arguments, words in (([], "no unfinished sweep"), (["typo"], "typo is not a sweep's run folder")):
        done = diagnose("sweep", "--resume", *arguments, cwd=tmp_path)
        assert (done.returncode, words in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_comes_twice_ends_a_load_in_order(sent):
    tidied = []

    async def load():
        try:
            signal.raise_signal(sent)
            await asyncio.sleep(60)
        finally:
            signal.raise_signal(sent)
            await asyncio.sleep(0)
            tidied.append(True)

    with pytest.raises(KeyboardInterrupt), termination_as_interrupt():
        run_network_loop(load())
    assert tidied and signal.getsignal(signal.SIGINT) is signal.default_int_handler
