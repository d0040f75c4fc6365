"""An open loop is steady, or it is overloaded and misses its SLO."""

import heapq

import pytest

import batchscope
from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.report.terminal import render_levels
from batchscope.loadgen.workloads.arrivals import offsets_s
from batchscope.records.choices import Arrivals
from tests.support.levels import record, summarize

SLO = "ttft=60s"


def queueing(rate, seconds, *, seed=0, slots=8, slo=SLO):
    """Against slots that take a second for a request."""
    free, records = [0.0] * slots, []
    for start_s in offsets_s(Arrivals.POISSON, rate, 1, seed, round(rate * seconds)):
        first_ms = (max(start_s, heapq.heappop(free)) - start_s) * 1e3 + 100
        records.append(record(0, start_s, [first_ms + 100 * n for n in range(10)]))
        heapq.heappush(free, records[-1].end_s)
    return summarize(records, slo=slo, rate=rate)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("rate", "seconds"), [(9, 60), (11, 20), (24, 10)])
def test_a_queue_that_grows_misses_however_wide_the_slo(rate, seconds, seed):
    level = queueing(rate, seconds, seed=seed)
    assert (level.overloaded, level.steady, level.goodput.meets_slo) == (True, False, False)
    assert (level.goodput.requests_per_s, level.requests_per_s) == (0, pytest.approx(8, rel=0.03))
    assert "^ overloaded" in render_levels([level])
    assert diagnose(Evidence(levels=[level]))[0].cause != "healthy"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rate", [1, 4, 6.4])
def test_a_queue_that_comes_and_goes_is_steady_and_goodput_stays_within_the_offer(rate, seed):
    level = queueing(rate, 30, seed=seed)
    assert (level.overloaded, level.steady, level.goodput.meets_slo) == (False, True, True)
    assert 0.7 * rate < level.goodput.requests_per_s <= rate


def test_a_level_shorter_than_a_request_shows_nothing_of_a_rate():
    level = queueing(8, 0.8)
    assert (level.goodput.share, level.goodput.meets_slo) == (1, False)
    assert "cannot show that this rate meets" in render_levels([level])


def tune(tmp_path, **load):
    engine = {"max_kv_tokens": 30_000, "max_num_tokens": 2048, "out": tmp_path}
    return batchscope.tune(isl=1000, osl=100, slo="ttft=2s,itl=50ms", **engine | load)


def test_a_tune_runs_on_until_an_overload_shows(tmp_path):
    run = tune(tmp_path, rate=26)
    (trial,) = run.trials.itertuples()
    assert (trial.overloaded, trial.goodput_meets_slo, run.recommended) == (True, False, None)
    assert trial.completed > 26 * 20 and trial.requests_per_s < 26


def test_trials_that_keep_up_tie_whatever_their_lengths(tmp_path):
    run = tune(tmp_path, rate=10, max_num_tokens=[64, 1024, 2048])
    assert list(run.trials.overloaded) == [True, False, False]
    assert list(run.trials.output_tokens_per_s[1:]) == [1000, 1000]
    assert run.recommended["max_num_tokens"] == 1024
