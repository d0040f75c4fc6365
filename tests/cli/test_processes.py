"""The default driver, spread over processes."""

import itertools
import json
import os
import resource
from collections import defaultdict

import psutil
import pytest

import batchscope
from tests.support.processes import diagnose, diagnose_json, has_ended, start, wait_until
from tests.support.servers import Completions, serving

pytestmark = pytest.mark.usefixtures("without_plots")

SHORT = ("--isl", 8, "--osl", 4)


@pytest.mark.parametrize(
    ("load", "workers"),
    [(("--concurrency", 7), 3), (("--concurrency", 2), 2), (("--rate", 100, "--max-connections", 2), 2)],
)
def test_processes_share_a_level_and_no_prompt(tmp_path, load, workers):
    server = Completions(token_s=0.001)
    with serving(*server.routes) as url:
        flags = ("--url", url, *SHORT, *load, "--requests", 31, "--warmup", 0, "--processes", 3)
        (level,) = diagnose_json("sweep", *flags, "--out", tmp_path)["levels"]
    assert (level["completed"], level["output_tokens"], level["audit"]["workers"]) == (31, 124, workers)
    assert len({body["prompt"] for body in server.bodies}) == len(batchscope.load(tmp_path).requests) == 31


def test_a_piped_datasets_conversations_stay_whole_in_each_process(tmp_path):
    rows = "\n".join(
        json.dumps({"turns": [{"text": f"talk{n} turn{k}"} for k in range(3)]}) for n in range(8)
    )
    server = Completions(token_s=0.001)
    with serving(*server.routes) as url:
        flags = ("--url", f"{url}/v1/completions", "--dataset", "/dev/stdin", "--session-header", "X-Talk")
        load = ("--concurrency", 4, "--requests", 24, "--osl", 5, "--processes", 2)
        done = diagnose("sweep", *flags, *load, "--out", tmp_path, input=rows)
    assert done.returncode == 0, done.stderr
    prompts = defaultdict(list)
    for headers, body in zip(server.headers, server.bodies, strict=True):
        prompts[headers["X-Talk"]] += [body["prompt"]] * (body["max_tokens"] == 5)
    pairs = [pair for each in prompts.values() for pair in itertools.pairwise(each)]
    assert len(pairs) >= 14
    assert all(later.startswith(earlier + " a" * 5) for earlier, later in pairs)


@pytest.mark.skipif(os.cpu_count() < 2, reason="there is no core to spread to")
def test_a_level_that_one_process_cannot_deliver_is_sent_again_from_more(tmp_path):
    server = Completions()
    with serving(*server.routes) as url:
        flags = ("--url", url, "--isl", 8, "--osl", 30, "--concurrency", 30, "--requests", 120, "--json")
        done = diagnose("sweep", *flags, "--out", tmp_path, limits={resource.RLIMIT_NOFILE: 64})
    (level,) = json.loads(done.stdout)["levels"]
    assert "Again, from" in done.stderr
    assert (level["audit"]["workers"] > 1, level["audit"]["connection_limit"]) == (True, None)
    assert level["completed"] == len(batchscope.load(tmp_path).requests) == 120
    assert len({body["prompt"] for body in server.bodies}) == len(server.bodies)


@pytest.mark.parametrize("victim", ["sweep", "child"])
def test_no_process_outlives_another(tmp_path, victim):
    with serving(*Completions().routes) as url:
        flags = ("--url", url, *SHORT, "--concurrency", 4, "--duration", 200, "--processes", 2)
        with start("sweep", *flags, "--out", tmp_path) as process:
            wait_until((tmp_path / "requests.jsonl").exists)
            children = psutil.Process(process.pid).children()
            (process if victim == "sweep" else children[0]).kill()
            if victim == "child":
                _, errors = process.communicate(None, 100)
                assert (process.returncode, "that send the load ended" in errors) == (3, True)
        assert len(children) == 2
        wait_until(lambda: all(map(has_ended, children)))


def test_a_queue_is_no_hang_while_another_process_gets_tokens(tmp_path, shared_clock):
    with serving(*Completions(slots=1, token_s=0.03, sleep=shared_clock.sleep).routes) as url:
        flags = ("--url", url, "--osl", 15, "--concurrency", 4, "--requests", 4, "--stall-timeout", 0.8)
        (level,) = diagnose_json("sweep", *flags, "--warmup", 0, "--processes", 4, "--out", tmp_path)[
            "levels"
        ]
    assert (level["completed"], level["audit"]["hung"]) == (4, 0)


def test_fewer_clients_than_processes_skip_no_row(tmp_path):
    (tmp_path / "rows").write_text("\n".join(json.dumps({"prompt": f"row{n}"}) for n in range(8)))
    server = Completions(token_s=0.001)
    with serving(*server.routes) as url:
        flags = (
            "--url",
            url,
            "--dataset",
            tmp_path / "rows",
            "--osl",
            2,
            "--concurrency",
            1,
            "--requests",
            8,
        )
        diagnose_json("sweep", *flags, "--warmup", 0, "--processes", 2, "--out", tmp_path / "run")
    assert [body["prompt"].split()[-1] for body in server.bodies] == [f"row{n}" for n in range(8)]
