"""Locust, as users run it and as `diagnose sweep` does."""

import contextlib
import json
import os
import signal
import urllib.parse
import urllib.request

import psutil
import pytest

import batchscope
from batchscope.records.run_folder import RunFolder
from tests.support.locust_process import WITHOUT_PLOTS, free_port, locust
from tests.support.processes import diagnose, diagnose_json, has_ended, start, wait_until
from tests.support.servers import Completions, answering, serving

SMALL = ("--isl", 8, "--osl", 10)


def after_requests(count, statement):
    """Lines for a locustfile. Locust's own --run-time would leave the count to the machine's speed."""
    return WITHOUT_PLOTS + (
        "import gevent, itertools, locust, signal\n"
        "ended = itertools.count(1)\n"
        "@locust.events.init.add_listener\n"
        "def listen(environment, **_):\n"
        "    @environment.events.request.add_listener\n"
        "    def count(**_):\n"
        f"        if next(ended) == {count}:\n"
        f"            {statement}\n"
    )


def test_headless_users_on_the_built_in_engine(tmp_path):
    flags = ("--headless", "-u", 4, "-r", 4, "-t", "2s", "--device", "sim", *SMALL, "--out", tmp_path)
    with locust(*flags, before="") as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    assert all(words in output for words in (" TTFT ", " ITL ", "These figures are simulated.", "Run folder"))
    (level,) = RunFolder(tmp_path).read_levels()
    assert (level.concurrency, level.failed, level.output_tokens) == (4, 0, 10 * level.completed)
    assert json.loads((tmp_path / "findings.json").read_text())


def test_ctrl_c_on_a_master_and_its_workers_gives_the_findings(tmp_path):
    server, port = Completions(), free_port()
    link = (
        "--processes",
        2,
        "--master-bind-host",
        "127.0.0.1",
        "--master-bind-port",
        port,
        "--master-port",
        port,
    )
    with (
        serving(*server.routes) as url,
        locust("--headless", "-H", url, "-u", 4, "-r", 4, *link, *SMALL, "--out", tmp_path) as process,
    ):
        wait_until(lambda: len(server.bodies) > 60)
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate()
    assert ("Run folder" in output, "Traceback" in output, "were lost" in output) == (True, False, False), (
        output
    )


def test_ctrl_c_that_lands_in_a_users_request_gives_the_findings(tmp_path):
    interrupt = after_requests(61, "signal.raise_signal(signal.SIGINT)")
    flags = ("--headless", "-u", 4, "-r", 4, "-t", "60s", *SMALL, "--out", tmp_path / "run")
    with serving(*Completions().routes) as url, locust("-H", url, *flags, before=interrupt) as process:
        output, _ = process.communicate()
    assert ("Run folder" in output, "Traceback" in output) == (True, False), output
    (level,) = RunFolder(tmp_path / "run").read_levels()
    assert level.failed == 0 < level.completed < 100


def test_in_the_web_ui_each_count_of_users_is_a_level(tmp_path):
    port, server = free_port(), Completions()

    def call(path, **form):
        with contextlib.suppress(OSError):
            data = urllib.parse.urlencode(form).encode() or None
            return urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", data).read()

    with (
        serving(*server.routes) as url,
        locust("--web-host", "127.0.0.1", "-P", port, "--out", tmp_path) as process,
    ):
        wait_until(lambda: call("/stats/requests"))
        for users, total in ((1, 6), (3, 30)):
            call("/swarm", user_count=users, spawn_rate=10, host=url, osl="10")
            wait_until(lambda total=total: len(server.bodies) > total)
        wait_until(
            lambda: {"TTFT", "ITL"} <= {row["name"] for row in json.loads(call("/stats/requests"))["stats"]}
        )
        assert call("/stop", now=1) or call("/stop")  # older releases take a GET
        assert any("Run folder" in line for line in process.stdout)
    levels = RunFolder(tmp_path).read_levels()
    assert [level.concurrency for level in levels] == [1, 3]
    assert sum(level.output_tokens for level in levels) == 10 * len(server.bodies)


@contextlib.contextmanager
def master_and_workers(tmp_path, url, *flags):
    """The second worker's clock is an hour ahead."""
    port, ahead = free_port(), "import batchscope.runtime\nbatchscope.runtime._EPOCH_OFFSET_S += 3600\n"
    master = (
        "--master",
        "--master-bind-host",
        "127.0.0.1",
        "--master-bind-port",
        port,
        "--expect-workers",
        2,
    )
    worker = ("--worker", "--master-port", port)
    with (
        locust("--headless", "-H", url, *master, *SMALL, "--out", tmp_path / "run", *flags) as process,
        locust(*worker),
        locust(*worker, before=ahead) as second,
    ):
        yield process, second


def test_workers_step_through_levels_with_their_own_prompts_on_one_clock(shared_clock, tmp_path):
    server = Completions(slots=4, token_s=0.01, sleep=shared_clock.sleep)
    with (
        serving(*server.routes) as url,
        master_and_workers(tmp_path, url, "--concurrency", "1,11") as (master, _),
    ):
        output, _ = master.communicate()
    assert (master.returncode, "4 of 11 requests were running" in output) == (0, True), output
    levels = RunFolder(tmp_path / "run").read_levels()
    assert [(x.completed, x.audit.workers, x.end_s - x.start_s < 600) for x in levels] == [
        (8, 1, True),
        (33, 2, True),
    ]
    assert len({body["prompt"] for body in server.bodies}) == len(server.bodies)


def test_workers_hold_their_own_conversations_from_the_opening_turn_on(shared_clock, tmp_path):
    server = Completions(sleep=shared_clock.sleep)
    load = ("--concurrency", 6, "--turns", 3, "--think-time", 0.2, "--session-header", "X-Talk")
    with serving(*server.routes) as url, master_and_workers(tmp_path, url, *load) as (master, _):
        output, _ = master.communicate()
    (level,) = RunFolder(tmp_path / "run").read_levels()
    assert (level.completed, level.audit.workers, level.valid) == (18, 2, True), output
    later = [x for x in RunFolder(tmp_path / "run").iter_requests() if x.turn > 1]
    assert (len(later) >= 10, all(x.reusable_tokens for x in later)) == (True, True)


def test_users_hold_conversations_and_pause_between_turns(shared_clock, tmp_path):
    flags = ("--headless", "-u", 3, "-r", 10, "--isl", 5, "--osl", 4, "--turns", 3, "--think-time", 0.2)
    stop = after_requests(30, "gevent.spawn(environment.runner.quit)")
    with (
        serving(*Completions(sleep=shared_clock.sleep).routes) as url,
        locust("-H", url, *flags, "--out", tmp_path / "run", before=stop) as done,
    ):
        output, _ = done.communicate(timeout=120)
    assert done.returncode == 0, output
    requests = batchscope.load(tmp_path / "run").requests.sort_values("start_s")
    assert list(requests.input_tokens) == list(requests.turn * 9 - 4)
    turns = requests.groupby("conversation")
    assert (turns.start_s.shift(-1) - requests.end_s).min() >= 0.19


def test_a_user_that_came_just_before_the_stop_is_counted(shared_clock, tmp_path):
    stop = WITHOUT_PLOTS + (
        "import gevent, locust\n"
        "@locust.events.init.add_listener\n"
        "def listen(environment, **_):\n"
        "    quit = environment.runner.quit\n"
        "    environment.events.spawning_complete.add_listener(lambda **_: gevent.spawn_later(0.01, quit))\n"
    )
    flags = ("--headless", "-u", 2, "-r", 1.9, "--osl", 4, "--out", tmp_path / "run")
    with (
        serving(*Completions(sleep=shared_clock.sleep).routes) as url,
        locust("-H", url, *flags, before=stop) as done,
    ):
        done.communicate(timeout=120)
    run = RunFolder(tmp_path / "run")
    assert run.read_levels()[0].concurrency == len({each.client for each in run.iter_requests()}) == 2


def test_users_that_come_at_once_are_not_counted_in_the_level_before(shared_clock, tmp_path):
    shape = WITHOUT_PLOTS + (
        "import locust\n"
        "class Steps(locust.LoadTestShape):\n"
        "    steps = iter([(2, 100), (2, 100), (6, 100), (6, 100)])\n"
        "    def tick(self):\n"
        "        return next(self.steps, None)\n"
    )
    with (
        serving(*Completions(token_s=0.05, sleep=shared_clock.sleep).routes) as url,
        locust("-H", url, "--headless", "--osl", 8, "--out", tmp_path / "run", before=shape) as done,
    ):
        done.communicate(timeout=120)
    run = RunFolder(tmp_path / "run")
    assert [level.concurrency for level in run.read_levels()] == [2, 6]
    assert len({each.client for each in run.iter_requests() if each.level == 0}) == 2


def test_a_level_of_users_whose_server_died_is_unfinished(shared_clock, tmp_path):
    class Dying(Completions):
        async def complete(self, request):
            return await (super().complete if len(self.bodies) < 12 else answering(500))(request)

    flags = ("--headless", "-u", 2, "-r", 10, "--osl", 4, "--out", tmp_path / "run")
    stop = after_requests(30, "gevent.spawn(environment.runner.quit)")
    with (
        serving(*Dying(sleep=shared_clock.sleep).routes) as url,
        locust("-H", url, *flags, before=stop) as done,
    ):
        done.communicate(timeout=120)
    (level,) = batchscope.load(tmp_path / "run").levels.itertuples()
    assert (done.returncode, level.unfinished, level.completed, level.effective_batch > 1.5) == (
        3,
        True,
        12,
        True,
    )


def test_a_lost_worker_is_reported(shared_clock, tmp_path):
    server, flags = (
        Completions(sleep=shared_clock.sleep),
        ("--concurrency", 4, "--duration", 2, "--warmup", 0),
    )
    with serving(*server.routes) as url, master_and_workers(tmp_path, url, *flags) as (master, second):
        wait_until(lambda: len(server.bodies) > 20)
        second.kill()
        output, _ = master.communicate()
    assert "client_limited" in output
    assert "1 of 2 workers were lost" in output


@pytest.mark.parametrize("flags", [("--rate", 20), ("--concurrency", 3, "--protocol", "triton-grpc")])
def test_sweep_drives_locust(tmp_path, flags):
    common = ("--driver", "locust", "--processes", 2, "--device", "sim", *SMALL, "--requests", 13)
    (tmp_path / "locust.conf").write_text(
        "html = kept.html\n"
    )  # for the user's own tests, as is the variable
    variables = os.environ | {"LOCUST_CSV": "kept"}
    (level,) = diagnose_json("sweep", *common, *flags, cwd=tmp_path, env=variables)["levels"]
    assert not list(tmp_path.glob("kept*"))
    assert (level["completed"], level["output_tokens"], level["audit"]["workers"]) == (13, 130, 2)


def test_an_error_under_locust_keeps_its_message_and_status(tmp_path):
    done = diagnose(
        "sweep",
        "--driver",
        "locust",
        "--processes",
        1,
        "--url",
        f"127.0.0.1:{free_port()}",
        "--out",
        tmp_path / "r",
    )
    assert (done.returncode, "error: Cannot reach" in done.stderr, list(tmp_path.iterdir())) == (3, True, [])


def test_nothing_outlives_a_killed_sweep(tmp_path):
    flags = ["--driver", "locust", "--processes", "2", "--device", "sim", "--duration", "60", "--osl", "8"]
    with start("sweep", *flags, "--out", tmp_path) as process:
        wait_until((tmp_path / "requests.jsonl").exists)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(children) == 5
    wait_until(lambda: all(map(has_ended, children)))


def test_users_that_leave_slowly_do_not_count_for_the_lower_level(tmp_path):
    fewer = after_requests(40, "environment.runner.start(2, 8)")
    flags = ("--headless", "-u", 8, "-r", 100, *SMALL, "--requests", 130, "--out", tmp_path / "run")
    with serving(*Completions(token_s=0.005).routes) as url, locust("-H", url, *flags, before=fewer) as done:
        output, _ = done.communicate(timeout=120)
    run = RunFolder(tmp_path / "run")
    assert [level.concurrency for level in run.read_levels()] == [8, 2], output
    assert len({record.client for record in run.iter_requests() if record.level == 1}) == 2


def test_fewer_requests_than_users_are_a_level_of_that_many_and_a_finished_sweep(tmp_path):
    flags = ("--headless", "-u", 20, "-r", 100, *SMALL, "--requests", 5, "--out", tmp_path / "run")
    with serving(*Completions(token_s=0.05).routes) as url, locust("-H", url, *flags) as done:
        output, _ = done.communicate(timeout=120)
    (level,) = RunFolder(tmp_path / "run").read_levels()
    assert (level.concurrency, level.completed) == (5, 5), output
    assert RunFolder(tmp_path / "run").read_manifest().load.concurrency == (5,)


def test_replies_that_outlast_a_stop_are_no_hang_and_their_users_end(tmp_path):
    hurried = WITHOUT_PLOTS + (
        "import locust, batchscope.loadgen.drivers.locust_worker as worker\n"
        "worker._DRAIN_S = 0.1\n"
        "@locust.events.test_stop.add_listener\n"
        "def count(environment): print('left', len(environment.runner.user_greenlets))\n"
    )
    server, flags = Completions(token_s=0.05), ("--headless", "-u", 2, "-r", 10, "--osl", 5000)
    with (
        serving(*server.routes) as url,
        locust("-H", url, *flags, "--out", tmp_path / "run", before=hurried) as process,
    ):
        wait_until(lambda: len(server.bodies) == 2)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=120)
    assert ("No reply had ended" in output, "left 0" in output, "hung" in output) == (True, True, False), (
        output
    )


def test_users_that_only_queue_do_not_count_in_the_batch(shared_clock, tmp_path):
    """The first level's users come at once, and the second's find the queue full."""

    class Prefilling(Completions):
        """First tokens come at the end of a step, which takes as long as all its prompts."""

        prompts = 0

        async def complete(self, request):
            if not self.waiting:
                self.prompts += 1
                await shared_clock.sleep(0.005)
                await shared_clock.sleep(0.01 * self.prompts)
                self.prompts -= 1
            return await super().complete(request)

    server = Prefilling(slots=4, token_s=0.02, sleep=shared_clock.sleep)
    more = after_requests(48, "environment.runner.start(32, 100)")
    flags = ("--headless", "-u", 16, "-r", 100, *SMALL, "--requests", 160, "--out", tmp_path / "run")
    with serving(*server.routes) as url, locust("-H", url, *flags, before=more) as done:
        output, _ = done.communicate(timeout=120)
    levels = RunFolder(tmp_path / "run").read_levels()
    assert [level.concurrency for level in levels] == [16, 32], output
    assert [level.effective_batch for level in levels] == pytest.approx([4, 4], abs=0.5)

    # As the folder was while the second level ran.
    stored, manifest = tmp_path / "run" / "levels.jsonl", tmp_path / "run" / "run.json"
    stored.write_text(stored.read_text().splitlines(keepends=True)[0])
    data = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(data | {"load": data["load"] | {"concurrency": None}}))
    assert list(batchscope.load(tmp_path / "run").levels.effective_batch) == pytest.approx([4, 4], abs=1)
