"""Clients that start slowly, and a load's figures while it runs."""

import re

import pytest
from msgspec import structs

from batchscope.records.load import Failure
from batchscope.workflows.live_figures import LiveFigures
from tests.support.in_process import diagnose_json, serve
from tests.support.levels import record, summarize

SECOND_OF_TOKENS = [100 * n for n in range(1, 11)]


def ramp(clients, until_s):
    """One more each second."""
    return [
        record(n, at_s, SECOND_OF_TOKENS) for at_s in range(until_s) for n in range(min(clients, at_s + 1))
    ]


@pytest.mark.parametrize(("until_s", "is_steady"), [(50, False), (55, True)])
def test_a_slow_ramp_does_not_lower_a_levels_throughput(until_s, is_steady):
    level = summarize(ramp(50, until_s), concurrency=50)
    assert (level.steady, level.output_tokens_per_s) == (is_steady, pytest.approx(500, rel=0.02))
    assert level.judged_from_s >= 48


@pytest.mark.usefixtures("without_plots", "virtual_clock")
@pytest.mark.parametrize("duration_s", [3.8, 5])
def test_the_server_is_judged_at_full_load_after_a_slow_ramp(tmp_path, duration_s):
    load = "--concurrency", 16, "--stagger", 4, "--duration", duration_s, "--isl", 16, "--osl", 32
    (finding,) = diagnose_json("sweep", "--device", "sim", *load, "--out", tmp_path)["findings"]
    assert (finding["cause"], finding["warnings"]) == ("healthy", [])
    assert int(finding["summary"].split(" of ")[1].split()[0]) >= 13


@pytest.mark.usefixtures("without_plots", "virtual_clock")
@pytest.mark.parametrize(
    "load",
    [("--stagger", 3.7, "--osl", 400), ("--stagger", 0.1, "--osl", 16, "--think-time", 1)],
    ids=["ramp", "pauses"],
)
def test_a_test_that_is_too_short_says_how_long_is_enough(tmp_path, load):
    def finding(duration_s):
        flags = "--concurrency", 4, *load, "--duration", duration_s, "--out", tmp_path / str(duration_s)
        return diagnose_json("sweep", "--url", server.url, *flags)["findings"][0]

    with serve("--device", "sim") as server:
        short = finding(3)
        assert (short["cause"], "too short" in short["summary"]) == ("undetermined", True), short["summary"]
        assert finding(re.search(r"--duration (\d+)", short["fix"])[1])["cause"] == "healthy"


def test_live_figures_count_no_tokens_as_missing_that_are_still_in_flight():
    live = LiveFigures(0)
    for each in ramp(4, 30):
        live.add(each)
    for time_s in (30.0, 30.5, 30.99):
        figures = live.at(time_s)
        assert (figures.output_tokens_per_s, figures.ttft_ms.p50, figures.itl_ms.p99) == pytest.approx(
            (40, 100, 100)
        )
    assert live.at(40).output_tokens_per_s == 0
    live.add(structs.replace(record(0, 41, [1]), failure=Failure.CONNECTION, error="refused"))
    assert (live.error, live.at(42).ttft_ms.p50) == ("refused", None)
