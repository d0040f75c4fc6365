"""Why a prefix cache misses conversations, and where its cliff is."""

import itertools
import re

import pytest

import batchscope
from batchscope.records.run_folder import RunFolder
from benchmarks.real_servers.cliffs import crossing
from tests.support.in_process import diagnose_json
from tests.support.processes import overridden
from tests.support.servers import CachingReplicas, serving

pytestmark = pytest.mark.usefixtures("without_plots", "virtual_clock")

REASONS = ("cache_off", "eviction", "routing", "changed")
TALK = ("--turns", "4-8", "--isl", "100-300", "--osl", 10, "--think-time", "0.5-1.5", "--duration", 12)
_STAMPS = itertools.count()


def stamped(at):
    return lambda words: [*words[:at], str(next(_STAMPS)), *words[at:]]


def first_finding(server, folder, clients, *flags):
    with serving(*server.routes) as url:
        load = (
            "--url",
            url,
            *overridden(TALK, flags),
            "--concurrency",
            clients,
            "--session-header",
            "X-Talk",
        )
        return diagnose_json("sweep", *load, "--out", folder)["findings"][0]


@pytest.mark.parametrize("shared", [0, 200])
@pytest.mark.parametrize(
    ("server", "clients", "reason", "advice"),
    [
        ({"pool_tokens": 0}, "12", "cache_off", "cach"),
        ({"pool_tokens": 5000}, "2,16", "eviction", "a pool needs about"),
        ({"replicas": 2}, "13", "routing", "to one replica"),
        ({"replicas": 4}, "2,12", "routing", "to one replica"),
        ({"rewrite": stamped(90)}, "2,12", "changed", "no time or id"),
        ({"rewrite": stamped(20), "replicas": 2, "is_sticky": True}, "2,12", "changed", "no time or id"),
    ],
)
def test_the_replies_counts_alone_name_the_reason(tmp_path, server, clients, reason, advice, shared):
    finding = first_finding(CachingReplicas(**server), tmp_path, clients, "--prefix-tokens", shared)
    cache = finding["prefix_cache"]
    assert (finding["cause"], finding["confidence"]) == ("prefix_cache_missed", "possible")
    assert advice in finding["fix"]
    assert sum(cache[each] for each in REASONS) == pytest.approx(
        cache["ceiling"] - cache["hit_rate"], abs=1e-3
    )
    assert cache[reason] > 0.8 * sum(cache[each] for each in REASONS)
    assert cache["cliff_conversations"] is None


@pytest.mark.parametrize(
    "server",
    [{"replicas": 3, "is_sticky": True}, {"rewrite": lambda words: ["b" if x == "a" else x for x in words]}],
    ids=["sticky", "replies rewritten"],
)
def test_what_no_setting_could_regain_is_no_fault(tmp_path, server):
    finding = first_finding(CachingReplicas(**server), tmp_path, "2,12", "--osl", 100)
    assert finding["cause"] != "prefix_cache_missed"
    assert [finding["prefix_cache"][each] for each in REASONS[:3]] == [0, 0, 0]


def test_two_reasons_share_the_distance(tmp_path):
    both = first_finding(CachingReplicas(2, 8000), tmp_path / "a", "3,16", "--duration", 30)["prefix_cache"]
    alone = first_finding(CachingReplicas(2), tmp_path / "b", "3,16", "--duration", 30)["prefix_cache"]
    assert both["routing"] == pytest.approx(alone["routing"], abs=0.08)
    assert both["eviction"] == pytest.approx(alone["hit_rate"] - both["hit_rate"], abs=0.08)
    assert min(both["routing"], both["eviction"]) > 0.15


@pytest.mark.parametrize("more", [{"think_time": 1}, {"think_time": "exponential:1", "prefix_tokens": 9000}])
def test_a_light_level_predicts_the_cliff_that_heavier_ones_cross(tmp_path, more):
    load = {"device": "sim", "max_kv_tokens": 30_000, "turns": "3-9", "isl": "200-600", "osl": 6}
    load |= {"duration": 10, **more}
    light = batchscope.sweep(concurrency=8, out=tmp_path / "a", **load).findings[0]
    heavy = batchscope.sweep(concurrency=[10, 14, 18, 22, 28], out=tmp_path / "b", **load).findings[0]
    measured = crossing(RunFolder(tmp_path / "b").read_levels())
    assert (light.prefix_cache.eviction < 0.01, heavy.cause) == (True, "prefix_cache_missed")
    assert light.prefix_cache.cliff_conversations == pytest.approx(measured, rel=0.2)
    assert heavy.prefix_cache.cliff_conversations == pytest.approx(measured, rel=0.2)
    assert "kv_pool_exhausted" not in [each.cause for each in batchscope.load(tmp_path / "b").findings]
    assert heavy.prefix_cache.eviction > 10 * heavy.prefix_cache.changed


@pytest.mark.parametrize("turns", [1, 2])
def test_system_prompts_that_do_not_all_fit_are_evicted_and_not_changed(tmp_path, turns):
    load = {"isl": 100, "osl": 8, "prefix_tokens": 1000, "prefixes": 12, "requests": 160, "concurrency": 2}
    finding = batchscope.sweep(device="sim", max_kv_tokens=4096, turns=turns, out=tmp_path, **load).findings[
        0
    ]
    assert finding.prefix_cache.eviction > 5 * finding.prefix_cache.changed
    assert 12_000 < int(re.search(r"about ([\d,]+) tokens", finding.fix)[1].replace(",", "")) < 40_000


def test_parts_of_large_blocks_are_no_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(CachingReplicas, "BLOCK", 528)
    finding = first_finding(CachingReplicas(), tmp_path, "4", "--isl", 450, "--turns", 3)
    assert finding["cause"] != "prefix_cache_missed"
    assert "loses" not in finding["prefix_cache"]["summary"]
