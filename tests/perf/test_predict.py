"""The steady state, against the simulator's schedule and against what a real vLLM gave."""

import itertools
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from batchscope.engine.simulator.device import device_for
from batchscope.perf.cards import find_card, shipped_cards
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import MeasuredLoad, PerfModel
from batchscope.perf.models import find_shape
from batchscope.perf.percentiles import sample_requests
from batchscope.perf.predict import predict
from batchscope.perf.prior import PRIOR
from batchscope.perf.roofline import Step
from batchscope.perf.step_time import StepTime
from batchscope.records.choices import Precision
from batchscope.records.settings import EngineSettings, LoadSettings
from batchscope.workflows.planning.load import demand_of
from benchmarks import perf_model
from tests.analysis.test_cases import OUTSIDE
from tests.support.tuning import trial_of

LLAMA = Deployment(shape=find_shape("llama-3.1-8b"), card=find_card("h100"))
PUBLISHED = OUTSIDE / "measured" / "published"


def chat(**load):
    return Demand(prompt=Tokens.fixed(1000), output=Tokens.fixed(200), **load)


@pytest.mark.parametrize(
    ("load", "limits"),
    [
        ({"rate": 16, "requests": 600, "isl": "500-1500", "osl": "100-400"}, {}),
        ({"rate": 4, "requests": 400, "isl": "lognormal:4000,3000", "osl": "50-150"}, {}),
        ({"concurrency": 128, "requests": 700, "isl": "500-1500", "osl": "100-400"}, {}),
        ({"concurrency": 64, "requests": 400, "isl": "256-768", "osl": "64-192"}, {"max_batch_size": 24}),
        ({"concurrency": 64, "requests": 400, "isl": "256-768", "osl": "64-192"}, {"max_num_tokens": 256}),
    ],
)
def test_it_agrees_with_the_simulator_on_the_same_step_times(load, limits):
    trial, time = trial_of(load, prefix_cache=False, **limits), device_for(EngineSettings()).time
    constants = time.constants._replace(
        front_end_ms=0, front_end_token_ms=0, bunching_steps=0, bunching_share=0
    )
    deployment = replace(time.deployment, max_graph_tokens=1024, **limits)
    lengths = demand_of(LoadSettings(isl=load["isl"], osl=load["osl"]), None, [])
    demand = replace(lengths, clients=load.get("concurrency"), rate_per_s=load.get("rate"))
    forecast = predict(deployment, demand, constants)
    requests = sample_requests(deployment, demand, constants, forecast)
    assert forecast.output_tokens_per_s == pytest.approx(trial.output_tokens_per_s, rel=0.08)
    assert forecast.tpot_ms == pytest.approx(trial.itl_ms.mean, rel=0.1)
    assert forecast.ttft_ms == pytest.approx(trial.ttft_ms.mean, rel=0.3)
    assert np.percentile(requests.ttft_ms, 90) == pytest.approx(trial.ttft_ms.p90, rel=0.3)
    assert np.percentile(requests.latency_ms, 90) == pytest.approx(trial.latency_ms.p90, rel=0.17)


def mean_errors(rows):
    return np.nanmean(np.abs(np.array([row.ratios(PRIOR) for row in rows]) - 1), axis=0)


def test_it_meets_the_recorded_vllm():
    tpot, throughput, _ = mean_errors(perf_model.recorded_rows())
    assert tpot < 0.13 and throughput < 0.07


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published curves")
def test_the_shipped_constants_fit_the_published_curves():
    rows = list(perf_model.published_rows(PUBLISHED))
    dense = mean_errors(row for row in rows if not row.load.deployment.shape.experts)
    experts = mean_errors(row for row in rows if row.load.deployment.shape.experts)
    assert all(dense < [0.07, 0.07, 0.33]) and all(experts < [0.13, 0.2, 0.26])


@pytest.mark.parametrize("card", shipped_cards(), ids=lambda card: card.name)
def test_no_card_passes_its_peak_rates(card):
    time = StepTime(replace(LLAMA, card=card), PRIOR)
    assert time.ms(Step(decodes=1, yields=1, graph_rows=1)) > 15 / card.memory_tb_per_s
    assert time.ms(Step(prompts=64, prompt_tokens=8192)) > 8192 * 14 / card.bf16_tflop_per_s


@pytest.mark.parametrize(
    "limits", [{}, {"max_batch_size": 20}, {"max_num_tokens": 256}, {"kv_tokens": 30_000}]
)
def test_more_clients_never_give_much_less_and_littles_law_holds(limits):
    loads = range(1, 1500, 7)
    forecasts = [predict(replace(LLAMA, **limits), chat(clients=n), PRIOR) for n in loads]
    assert [x.requests_per_s * x.latency_ms / 1e3 for x in forecasts] == pytest.approx(list(loads))
    assert all(b.requests_per_s > 0.98 * a.requests_per_s for a, b in itertools.pairwise(forecasts))


@pytest.mark.parametrize("load", [{"clients": 1}, {"clients": 4}, {"clients": 64}, {"rate_per_s": 100}])
def test_replies_of_one_token_take_less_than_those_of_two(load):
    one, two = (
        predict(LLAMA, Demand(prompt=Tokens.fixed(200), output=Tokens.fixed(n), **load), PRIOR)
        for n in (1, 2)
    )
    assert 0.4 * two.latency_ms < one.latency_ms < 1.1 * two.latency_ms


def test_one_prompt_has_one_rank_under_data_parallel_attention():
    split = Deployment(shape=find_shape("qwen3-30b-a3b"), card=find_card("h100"), tp=8)
    load = Demand(prompt=Tokens.fixed(30_000), output=Tokens.fixed(10), clients=1)
    assert (
        predict(replace(split, dp_attention=True), load, PRIOR).ttft_ms
        > 1.5 * predict(split, load, PRIOR).ttft_ms
    )


def test_past_saturation_the_wait_has_no_bound():
    capped = replace(LLAMA, max_batch_size=16)
    most = predict(capped, chat(clients=100), PRIOR).requests_per_s
    below, above = (predict(capped, chat(rate_per_s=share * most), PRIOR) for share in (0.9, 1.1))
    assert (below.is_overloaded, below.requests_per_s) == (False, pytest.approx(0.9 * most))
    assert above.is_overloaded and above.requests_per_s == pytest.approx(most, rel=0.03)


def test_replicas_share_the_load():
    one, four = (
        predict(LLAMA, chat(clients=32), PRIOR),
        predict(replace(LLAMA, replicas=4), chat(clients=128), PRIOR),
    )
    assert (four.output_tokens_per_s, four.ttft_ms) == pytest.approx(
        (4 * one.output_tokens_per_s, one.ttft_ms)
    )


def test_a_prefix_cache_gives_what_it_gave_vllm():
    """On an H100, 32 clients of 4,000/64 tokens that share 3,800 gained 5.14 times."""
    load = Demand(prompt=Tokens.fixed(4000), output=Tokens.fixed(64), clients=32)
    cached, plain = (
        predict(LLAMA, x, PRIOR) for x in (replace(load, hit_rate=0.95, shared_tokens=3800), load)
    )
    assert cached.requests_per_s / plain.requests_per_s == pytest.approx(5.14, rel=0.2)


def test_speculation_gains_at_a_light_load_and_loses_at_a_heavy_one():
    def gain(clients, acceptance):
        drafting = replace(LLAMA, draft_tokens=4, acceptance=acceptance)
        load = Demand(prompt=Tokens.fixed(128), output=Tokens.fixed(512), clients=clients)
        return predict(drafting, load, PRIOR).requests_per_s / predict(LLAMA, load, PRIOR).requests_per_s

    assert 2 < gain(1, 0.8) < 3.36 and gain(1, 0) < 1 and gain(500, 0.4) < 1


def test_four_bits_speed_up_decoding_and_on_hopper_not_prefill():
    plain, narrow = (
        StepTime(replace(LLAMA, precision=each), PRIOR) for each in (Precision.BF16, Precision.INT4)
    )
    decode, prefill = Step(decodes=1, yields=1, graph_rows=1), Step(prompts=8, prompt_tokens=8192)
    assert narrow.ms(decode) < 0.6 * plain.ms(decode)
    assert narrow.ms(prefill) == pytest.approx(plain.ms(prefill), rel=0.01)


def test_two_levels_give_the_rest_of_another_servers_curve_and_narrow_its_range():
    true = PRIOR._replace(slowdown=1.25, kv_efficiency=0.55, request_ms=0.02)

    def measured(clients):
        x = predict(LLAMA, chat(clients=clients), true)
        return MeasuredLoad(LLAMA, chat(clients=clients), x.output_tokens_per_s, x.ttft_ms, x.tpot_ms)

    def rates(constants):
        return [predict(LLAMA, chat(clients=n), constants).output_tokens_per_s for n in (8, 32, 200)]

    (blind, _, blind_up), (best, _, up) = (
        x.spread(rates) for x in (PerfModel(), PerfModel().fit([measured(1), measured(100)]))
    )
    assert best == pytest.approx(rates(true), rel=0.03) and blind != pytest.approx(rates(true), rel=0.2)
    assert fmean(up) < fmean(blind_up) / 3
