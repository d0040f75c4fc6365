"""Measuring does not change what is measured: no prompt is met twice, and no scrape disturbs."""

import asyncio
import json
import shutil

import pytest
from aiohttp import web

import batchscope
from batchscope.errors import InputError
from batchscope.workflows import metrics_route
from batchscope.workflows.live_sources import MetricsUrl
from batchscope.workflows.source_options import SourceOptions
from tests.support.servers import Completions, answering, serving

pytestmark = pytest.mark.usefixtures("virtual_clock", "without_plots")

LOAD = {"concurrency": [1, 2], "requests": 4, "warmup": 0, "osl": 2}
SYSTEM = "You are a careful assistant, and answer in one line."


def prompts_of_two_sweeps(tmp_path, **flags):
    server = Completions(token_s=0)
    with serving(*server.routes) as url:
        for name in "ab":
            batchscope.sweep(url=url, out=tmp_path / name, **LOAD, **flags)
    prompts = [body["prompt"] for body in server.bodies]
    return prompts[:8], prompts[8:]


@pytest.fixture
def dataset(tmp_path):
    (path := tmp_path / "d.jsonl").write_text("".join(f'{{"prompt": "{SYSTEM} Q{n}"}}\n' for n in range(8)))
    return path


@pytest.mark.parametrize("source", ["dataset", "seed"])
def test_a_second_sweep_begins_no_prompt_as_the_first_did(tmp_path, dataset, source):
    first, second = prompts_of_two_sweeps(tmp_path, **{source: dataset if source == "dataset" else 7})
    assert not {tuple(x.split()[:5]) for x in first} & {tuple(x.split()[:5]) for x in second}
    assert [len(x.split()) for x in first] == [len(x.split()) for x in second]
    if source == "dataset":  # and the file's own sharing stays
        assert len({prompt.rpartition(" ")[0] for prompt in first[:4]}) == 1


def test_the_gate_knows_a_dataset_by_its_requests_and_not_its_name(tmp_path, dataset):
    def sweep(path):
        return batchscope.sweep(url=url, dataset=path, out=tmp_path / f"run{len(server.bodies)}", **LOAD)

    with serving(*(server := Completions(token_s=0)).routes) as url:
        first, renamed = sweep(dataset), sweep(shutil.copy(dataset, tmp_path / "copy.jsonl"))
        dataset.write_text(dataset.read_text().replace("careful", "curt"))
        edited = sweep(dataset)
    found = [str(batchscope.compare(first, run, tolerance="5%").regressions) for run in (renamed, edited)]
    assert ["dataset" in each for each in found] == [False, True]


def test_reuse_sends_the_file_as_it_is(tmp_path, dataset):
    first, second = prompts_of_two_sweeps(tmp_path, dataset=dataset, reuse_prompts=True)
    assert sorted(first) == sorted(second) == [f"{SYSTEM} Q{n}" for n in range(8)]


class Trtllm(Completions):
    def __init__(self, owner="tensorrt_llm", *, has_prometheus=False, delay_s=0):
        super().__init__(token_s=0.1, owner=owner)
        self.asked = []  # each path, and whether a request had come by then

        async def metrics(request):
            self.asked.append((request.path, bool(self.bodies)))
            if request.path == "/metrics":
                await asyncio.sleep(delay_s)
                return web.Response(text=json.dumps([]))
            text = (
                f"trtllm_num_requests_running {self.running}\ntrtllm_num_scheduled_requests {self.running}\n"
            )
            return await answering(200 if has_prometheus else 404, text)(request)

        self.routes += [web.get("/metrics", metrics), web.get("/prometheus/metrics", metrics)]


@pytest.mark.parametrize(
    ("server", "is_asked_for", "during_load"),
    [
        ({}, False, set()),
        ({"has_prometheus": True}, False, {"/prometheus/metrics"}),
        ({"owner": "a proxy"}, False, set()),
        ({"owner": "a proxy", "has_prometheus": True}, False, {"/prometheus/metrics"}),
        ({"delay_s": 0.5}, True, set()),
        ({}, True, {"/metrics"}),
    ],
)
def test_trtllm_serves_json_is_polled_only_on_request_and_while_it_is_quick(
    tmp_path, monkeypatch, server, is_asked_for, during_load
):
    monkeypatch.setattr(metrics_route, "_SLOW_S", 0.4)
    server = Trtllm(**server)
    with serving(*server.routes) as url:
        run = batchscope.sweep(
            url=url, out=tmp_path, metrics_url=f"{url}/metrics" if is_asked_for else None, **LOAD
        )
    is_polled = {path for path, is_late in server.asked if is_late and server.asked.count((path, True)) > 1}
    assert (is_polled, ("/metrics", True) in server.asked) == (during_load, "/metrics" in during_load)
    assert (len(run.samples) > 0) == ("/prometheus/metrics" in during_load)


def test_a_watch_ends_rather_than_hold_up_the_streams_again(monkeypatch):
    monkeypatch.setattr(metrics_route, "_SLOW_S", 0.05)
    server = Trtllm(delay_s=0.1)
    with serving(*server.routes) as url:
        (source := MetricsUrl(SourceOptions().address_of(f"{url}/metrics"))).poll()
        with pytest.raises(InputError, match="is not read again"):
            source.poll()
    assert [path for path, _ in server.asked] == ["/metrics", "/prometheus/metrics"]
