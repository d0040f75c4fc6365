"""The settings that reproduce a fault."""

import json
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

from batchscope.engine.build import build_core
from batchscope.engine.clock import VirtualClock
from batchscope.engine.scheduling.request import Request
from batchscope.records.choices import Device
from batchscope.records.iteration import Iteration
from batchscope.records.settings import EngineSettings
from tests.engine.clients import CHAT, COMPLETIONS, LONG, TRITON, open_stream, post_and_hold
from tests.support.processes import diagnose, has_ended, serve, wait_until
from tests.support.simulation import PLAIN

ENDLESS = {"prompt": [1], "max_tokens": LONG}


def steps(**settings):
    core, _ = build_core(
        EngineSettings(device=Device.SIM, profile=PLAIN, **settings), VirtualClock(), lambda _: None
    )
    core.scheduler.add(Request(0, [1] * 100, 3))
    return [core.step().iteration for _ in range(3)]


def test_host_time_lengthens_the_step_and_not_the_devices_part():
    for plain, slowed in zip(steps(overlap=False), steps(overlap=False, host_ms=7.5), strict=True):
        assert [plain.step_ms, slowed.device_ms] == pytest.approx([plain.device_ms] * 2, abs=0.01)
        assert slowed.step_ms - slowed.device_ms == pytest.approx(7.5, abs=0.01)


def test_a_step_stored_without_device_time_still_opens():
    stored = msgspec.to_builtins(steps()[0])
    del stored["device_ms"]
    assert msgspec.convert(stored, Iteration).device_ms is None


@pytest.mark.parametrize(
    ("flag", "value"), [("--frontend-limit", -1), ("--host-ms", "nan"), ("--stall-after", -1)]
)
def test_a_bad_value_is_refused(flag, value):
    done = diagnose("serve", "--device", "sim", "--port", 0, flag, value)
    assert (done.returncode, f"Bad value for {flag}" in done.stderr) == (2, True)


def test_the_front_end_queues_every_route_behind_its_limit(tmp_path):
    log = tmp_path / "steps.jsonl"
    asked = {
        COMPLETIONS: {"prompt": "a"},
        CHAT: {"messages": [{"role": "user", "content": "a"}]},
        TRITON: {"text_input": "a"},
    }
    with (
        ThreadPoolExecutor(3) as pool,
        serve("--device", "sim", "--grpc-port", 0, "--frontend-limit", 2, "--iteration-log", log) as server,
        open_stream(server) as stream,
    ):
        with post_and_hold(server, ENDLESS), post_and_hold(server, ENDLESS):
            wait_until(lambda: server.metric("active_requests") == 2)
            replies = [
                pool.submit(server.call, path, body | {"max_tokens": 3}) for path, body in asked.items()
            ]
            stream.send()
            with post_and_hold(server, ENDLESS):
                wait_until(lambda: server.metric("frontend_queued_requests") == 5)
            wait_until(lambda: server.metric("frontend_queued_requests") == 4)
            assert server.call(COMPLETIONS, {"prompt": ""})[0] == 400  # a refusal does not wait
        assert [reply.result()[0] for reply in replies] == [200] * 3
        assert stream.receive().as_numpy("text_output")[0] == b"t10 t11 t12"
        wait_until(lambda: server.metric("requests_total", outcome="abort") == 3)
    header, *lines = map(json.loads, log.read_text().splitlines())
    assert header["engine"]["frontend_limit"] == max(line["active_requests"] for line in lines) == 2


def test_a_stalled_engine_keeps_its_requests_and_still_answers_and_stops():
    with (
        ThreadPoolExecutor(2) as pool,
        serve("--device", "sim", "--stall-after", 3, "--frontend-limit", 2) as server,
    ):
        with post_and_hold(server, ENDLESS):
            wait_until(lambda: server.metric("generated_tokens_total") == 3)
            replies = [pool.submit(server.call, COMPLETIONS, ENDLESS) for _ in range(2)]
            wait_until(lambda: server.metric("frontend_queued_requests") == 1)
        wait_until(lambda: server.metric("active_requests") == 3)  # the one whose client left, too
        gauges = ("scheduled_requests", "waiting_requests", "kv_blocks_used", "generated_tokens_total")
        assert [server.metric(name) for name in gauges] == [1, 2, 1, 3]
        assert server.call("/health")[0] == 200
        (core,) = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert [reply.result()[0] for reply in replies] == [503] * 2
        assert (server.process.wait(30), has_ended(core)) == (0, True)


def test_a_stall_that_begins_while_idle_shows_the_next_request():
    with serve("--device", "sim", "--stall-after", 2) as server:
        assert server.call(COMPLETIONS, {"prompt": [1], "max_tokens": 2})[0] == 200
        wait_until(lambda: server.metric("active_requests") == 0)
        with post_and_hold(server, ENDLESS):
            wait_until(lambda: server.metric("active_requests") == 1)
            assert server.metric("generated_tokens_total") == 2
