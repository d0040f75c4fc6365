"""Sweeps of several replicas behind a round-robin proxy."""

import itertools

import pytest
from aiohttp import web

from tests.support import lines
from tests.support.in_process import diagnose_json
from tests.support.servers import Completions, serving

pytestmark = pytest.mark.usefixtures("without_plots", "virtual_clock")


class Replica(Completions):
    def __init__(self, **options):
        super().__init__(**{"token_s": 0.05, **options})
        self.tokens, sleep = 0, self._sleep

        async def step(seconds):
            await sleep(seconds)
            self.tokens += 1

        self._sleep = step

    async def metrics(self, _):
        return web.Response(text=lines.vllm_metrics(self.running, self.waiting, 0.1, tokens=self.tokens))


def in_turn(handlers):
    turns = itertools.cycle(handlers)

    async def handle(request):
        return await next(turns)(request)

    return handle


def sweep(tmp_path, replicas, named, order=None):
    routes = [
        replicas[0].routes[0],
        web.post("/v1/completions", in_turn([replicas[n].complete for n in order or range(len(replicas))])),
        web.get("/metrics", in_turn([each.metrics for each in replicas])),
        *(web.get(f"/{n}/metrics", each.metrics) for n, each in enumerate(replicas)),
    ]
    with serving(*routes) as url:
        flags = [word for n in named for word in ("--metrics-url", f"{url}/{n}/metrics")]
        load = ("--concurrency", "1,32", "--duration", 5, "--isl", 8, "--osl", 12)
        return diagnose_json("sweep", "--url", url, *flags, *load, "--out", tmp_path)


@pytest.mark.parametrize(
    "named", [range(4), range(2), [0], []], ids=["all", "two", "one", "through-the-proxy"]
)
def test_healthy_replicas_are_healthy_however_few_are_seen(tmp_path, named):
    (finding,) = sweep(tmp_path, [Replica() for _ in range(4)], named)["findings"]
    assert (finding["cause"], bool(finding["warnings"])) == ("healthy", len(named) < 4)


def test_a_queue_at_a_replica_out_of_sight_is_not_health(tmp_path):
    first = sweep(tmp_path, [Replica(), Replica(slots=2), Replica()], [0])["findings"][0]
    assert (first["cause"], "each replica's --metrics-url" in first["fix"]) == ("undetermined", True)


@pytest.mark.parametrize(
    ("odd", "order", "cause"),
    [
        ({"slots": 2}, None, "batch_size_cap"),
        ({"token_s": 0.2}, None, "replica_imbalance"),
        ({}, [1] * 6 + [0], "replica_imbalance"),
    ],
    ids=["capped", "slow", "skewed"],
)
def test_the_odd_replica_is_named(tmp_path, odd, order, cause):
    result = sweep(tmp_path, [Replica(), Replica(**odd), Replica()], range(3), order)
    first, rows = result["findings"][0], result["replicas"]
    assert (first["cause"], first["replica"], len(rows)) == (cause, rows[1]["name"], 3)
    assert sum(row["running"] + row["waiting"] for row in rows) == pytest.approx(32, abs=1)
