"""Locust's web UI, in headless Chromium."""

import contextlib
import json
import subprocess
import urllib.request

import pytest
from playwright.sync_api import expect

from batchscope.records.run_folder import RunFolder
from tests.support.browser import chromium
from tests.support.locust_process import WITHOUT_PLOTS, free_port, locust
from tests.support.processes import wait_until
from tests.support.servers import Completions, serving

PATIENCE_MS = 60_000
# Locust's page asks every 2 s, so it is sure to see the state in which users are being stopped.
SLOW_TO_STOP = """
import gevent, locust
from batchscope.cli.locustfile import LlmUser
LlmUser.on_stop = lambda user: gevent.sleep(4.5 * (user.environment.parsed_options.osl == "24"))
"""


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url):
        return True


@pytest.fixture
def server():
    """It starts before the browser, whose event loop would be in its way."""
    server = Completions()
    with serving(*server.routes) as server.url:
        yield server


@pytest.fixture
def page(server, tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("locust")
    with (
        chromium() as browser,
        locust("-P", port, before=WITHOUT_PLOTS + SLOW_TO_STOP, cwd=folder, stdout=subprocess.DEVNULL),
    ):
        wait_until(lambda: answers(f"http://127.0.0.1:{port}"))
        page, errors = browser.new_context(viewport={"width": 1280, "height": 900}).new_page(), []
        page.on("pageerror", errors.append)
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        page.goto(f"http://127.0.0.1:{port}")
        yield page
        assert errors == []


def open_form(page):
    page.reload()
    page.locator("[name=userCount], header button:has-text('New')").first.wait_for()
    if not page.locator("[name=userCount]").count():
        page.get_by_role("button", name="New").click()
    page.get_by_text("Custom parameters").click()


def start(page, **typed):
    open_form(page)
    blank = dict.fromkeys(
        ("host", "protocol", "concurrency", "duration", "requests", "isl", "osl", "scenario", "out"), ""
    )
    for name, value in (blank | {"userCount": 2, "spawnRate": 100} | typed).items():
        page.fill(f"[name={name}]", str(value))
    page.click("button[type=submit]")


def part(page, name):
    return page.locator(f"#batchscope [data-is={name}]")


def wait_for_result(page, out):
    expect(part(page, "folder")).to_contain_text(str(out))
    expect(part(page, "doing")).to_be_hidden()
    expect(page.locator("header")).to_contain_text("stopped")


def test_the_whole_of_a_users_visit(page, server, tmp_path):
    """Locust's tests follow each other in one process, so each must leave it fit for the next."""
    what_cannot_start_says_why(page, tmp_path)
    requests_and_duration_end_a_test_of_users(page, server, tmp_path)
    a_sweep_does_not_wait_for_users(page, server, tmp_path)
    live_figures_a_finding_and_a_slow_stop(page, tmp_path)


def test_only_the_users_of_a_test_that_the_command_line_started_can_be_edited(server, tmp_path):
    port = free_port()

    def edit(form):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/swarm", form.encode()) as reply:
            return json.load(reply)

    flags = ("-P", port, "--autostart", "-H", server.url, "--osl", 5, "-t", 60)
    with locust(*flags, cwd=tmp_path, stdout=subprocess.DEVNULL):
        wait_until(lambda: server.bodies)
        assert "Only the users" in edit("user_count=2&spawn_rate=100&osl=6")["message"]
        assert edit("user_count=2&spawn_rate=100")["success"]


def what_cannot_start_says_why(page, tmp_path):
    (tmp_path / "kept").write_text("mine")
    (tmp_path / "card.yaml").write_text("engine: {device: sim, profile: nosuch}")
    for typed, reason in (
        ({"host": f"http://127.0.0.1:{free_port()}"}, "Cannot reach"),
        ({"isl": "<b>many</b>"}, "<b>many</b>"),
        ({"out": tmp_path}, "is not empty"),
        ({"host": "ftp://127.0.0.1"}, "--host must be an address"),
        ({"protocol": "tgi"}, "Give --host."),
        ({"scenario": tmp_path / "card.yaml"}, "engine.profile nosuch is neither"),
    ):
        start(page, **typed)
        expect(page.locator("form")).to_contain_text(reason)
        expect(page.locator("header")).to_contain_text("ready")


def requests_and_duration_end_a_test_of_users(page, server, tmp_path):
    start(page, host=server.url, osl=5, requests=9, out=tmp_path / "a")
    wait_for_result(page, tmp_path / "a")
    assert RunFolder(tmp_path / "a").read_levels()[0].completed == len(server.bodies) == 9
    expect(part(page, "simulated")).to_be_hidden()
    start(page, host=server.url, osl=5, duration=0.3, out=tmp_path / "b")
    wait_for_result(page, tmp_path / "b")


def a_sweep_does_not_wait_for_users(page, server, tmp_path):
    start(page, host=server.url, osl=5, concurrency="1,4", userCount=2000, spawnRate=1, out=tmp_path / "c")
    wait_for_result(page, tmp_path / "c")
    expect(part(page, "levels").locator("tbody td:first-child")).to_contain_text(["1 client", "4 clients"])


def live_figures_a_finding_and_a_slow_stop(page, tmp_path):
    (scenario := tmp_path / "capped.yaml").write_text("engine: {device: sim, max_batch_size: 2}")
    start(page, scenario=scenario, userCount=16, isl=16, osl=24, out=tmp_path / "d")
    expect(part(page, "simulated")).to_be_visible()
    expect(page.locator("header")).not_to_contain_text("127.0.0.1")  # the host of the test before
    expect(part(page, "running")).to_have_text("2")
    expect(part(page, "waiting")).to_have_text("14")
    expect(part(page, "itl")).to_contain_text(" ms")
    expect(part(page, "headline")).to_contain_text("So far, ")
    expect(part(page, "seen")).to_contain_text("batch_size_cap")
    page.get_by_role("button", name="Stop").click()
    wait_for_result(page, tmp_path / "d")
    expect(part(page, "fix")).to_contain_text("--max-batch-size")
    flag = part(page, "fix").get_by_text("--max-batch-size")
    assert flag.evaluate("x => [x.textContent, getComputedStyle(x).display]") == [
        "--max-batch-size",
        "inline-block",
    ]

    (level,) = RunFolder(tmp_path / "d").read_levels()
    rows = {row["name"]: row for row in page.request.get(f"{page.url}stats/requests").json()["stats"]}
    assert rows["ITL"]["num_requests"] > 10 * level.completed  # gaps, not requests
    assert rows["latency"]["avg_content_length"] > 1000  # bytes, not tokens
    with page.expect_popup() as report:
        page.get_by_text("Open the report").click()
    expect(report.value.locator("body")).to_contain_text("--max-batch-size")
    open_form(page)
    expect(page.locator("[name=osl]")).to_have_value("24")
    expect(page.locator("[name=host]")).to_have_value("")
    expect(part(page, "fix")).to_be_attached()
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.eval_on_selector("#batchscope", "panel => panel.scrollWidth") <= 390
