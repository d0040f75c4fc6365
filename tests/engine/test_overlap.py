"""The core launches a step before the last one's tokens arrive. Times are on a virtual clock."""

import itertools

import pytest

from batchscope.engine.build import build_core
from batchscope.engine.scheduling.request import Request
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from tests.support.simulation import PLAIN


def run(request, **settings):
    core, _ = build_core(EngineSettings(device=Device.SIM, profile=PLAIN, **settings), None, lambda _: None)
    core.scheduler.add(request)
    steps = []
    while core.busy:
        steps.append(core.step())
    assert core.scheduler.pool.num_free == core.info.memory.kv_blocks
    return [output.token for step in steps for output in step.outputs], [step.iteration for step in steps]


@pytest.mark.parametrize(
    ("host_ms", "overlap", "combine"), [(4, True, max), (20, True, max), (4, False, sum)]
)
def test_overlap_hides_the_shorter_of_host_and_device(host_ms, overlap, combine):
    tokens, steps = run(Request(0, [5], 6), host_ms=host_ms, overlap=overlap)
    assert tokens == [6, 7, 8, 9, 10, 11]
    for step in steps[1:-1]:
        assert step.step_ms == pytest.approx(combine([host_ms, step.device_ms]), abs=0.01)
    for step, following in itertools.pairwise(steps):
        assert step.start_s + step.step_ms / 1e3 == pytest.approx(following.start_s, abs=1e-5)


def test_a_stop_token_costs_one_more_step_and_the_length_limit_none():
    by_length, by_stop = run(Request(0, [5], 3)), run(Request(0, [5], 50, stop_token_ids=frozenset({8})))
    assert by_length[0] == by_stop[0] == [6, 7, 8]
    assert (len(by_length[1]), len(by_stop[1])) == (3, 4)
