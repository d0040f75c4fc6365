"""A sliding window frees the blocks that it has passed."""

import json

import pytest

from batchscope.engine.build import build_core
from batchscope.engine.models.checkpoint import LARGE_MODEL, find_source
from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.scheduling.request import Request
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from batchscope.workflows.in_process import InProcessLoad
from tests.support.scheduling import add, make_scheduler, step

SMALL = {"tokens_per_block": 16, "max_num_tokens": 128, "window_tokens": 64}


@pytest.mark.parametrize(("window", "batch"), [(None, 1), (64, 8)])
def test_a_pool_holds_windows_and_not_contexts(window, batch):
    """Seven replies hold 6 blocks each, and the next prompt takes 13."""
    scheduler = make_scheduler(**SMALL | {"window_tokens": window, "kv_blocks": 60})
    for number in range(20):
        add(scheduler, number, 400, 400)
    assert max(len(step(scheduler).generation) for _ in range(200)) == batch


def test_a_request_may_outgrow_a_pool_that_holds_its_window():
    scheduler = make_scheduler(**SMALL, kv_blocks=6)
    sequence = add(scheduler, 0, 1000, 50)
    while scheduler.num_requests:
        step(scheduler)
    assert (len(sequence.tokens), scheduler.pool.num_free) == (1050, 6)
    with pytest.raises(RequestRefused, match="whole KV pool holds 80"):
        add(make_scheduler(**SMALL, kv_blocks=5), 0, 1000, 50)


def test_a_next_turn_hits_though_all_before_its_window_is_evicted():
    scheduler = make_scheduler(**SMALL, kv_blocks=16, prefix_cache=True)
    first = scheduler.add(Request(0, list(range(1000)), 30))
    while scheduler.num_requests:
        step(scheduler)
    scheduler.add(Request(1, [*first.tokens, 5, 6], 1))
    assert step(scheduler).cached_tokens == 1024


def test_the_simulator_frees_them_too(tmp_path):
    config = find_source(LARGE_MODEL).data | {"model_type": "mistral", "sliding_window": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    notices = []
    core, _ = build_core(EngineSettings(device=Device.SIM, model=str(tmp_path)), None, notices.append)
    steps = list(InProcessLoad(core, iter([Request(0, [1] * 100, 2000)]), 1).steps())
    assert max(each.kv_blocks_used for each in steps) == 256 // 32 + 1
    assert not any("whole contexts" in notice for notice in notices)
