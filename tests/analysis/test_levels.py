"""A level's figures, its audit, and what its timings alone say of the server."""

import random

import pytest
from msgspec import structs

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.report.terminal import render_levels
from batchscope.errors import InputError
from batchscope.records.choices import Search
from batchscope.records.load import Audit, Failure, Stats
from batchscope.records.server_log import ServerKind
from batchscope.records.slo import Slo
from batchscope.workflows import search
from tests.support.levels import closed_loop, record, summarize


def test_the_figures_of_a_level_worked_by_hand():
    records = [
        record(0, 100, [200, 600, 1000]),
        record(0, 101, [200, 600, 1000]),
        record(1, 100, [1500, 2500, 4000]),
    ]
    level = summarize(records, concurrency=2)
    assert (level.completed, level.output_tokens, level.overall_output_tokens_per_s) == (3, 9, 2.25)
    # Both clients have work for 2 s. They generate for 0.8 + 0.8 + 0.5 s of them.
    # The second ran from 0.2 s before its first token, so 0.7 of its 2.7 s count.
    assert (level.full_load_start_s, level.full_load_end_s) == (100, 102)
    assert (level.output_tokens_per_s, level.decoding) == pytest.approx(
        ((6 + 3 * 0.7 / 2.7) / 2, 2.1 / 2), abs=1e-3
    )
    assert (level.ttft_ms.p50, level.itl_ms.p50, level.latency_ms.mean) == (200, 400, 1000)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("rounds", [2, 20])
def test_ramp_up_and_drain_do_not_skew_the_steady_figures(stream, rounds):
    level = closed_loop(30, slots=6, rounds=rounds, stream=stream)  # each takes 0.54 s, after 4 others
    assert level.steady
    assert level.output_tokens_per_s == pytest.approx(6 * 50 / 0.54, rel=0.01)
    assert level.latency_ms.mean == pytest.approx(5 * 540, rel=0.01)
    assert level.effective_batch == pytest.approx(6, rel=0.02)


@pytest.mark.parametrize("tokens", [1, 4])
def test_waves_of_short_replies_give_the_true_rate(tokens):
    level = closed_loop(32, ttft_ms=200, tokens=tokens, rounds=3)
    assert level.output_tokens_per_s == pytest.approx(32 * tokens / (0.19 + 0.01 * tokens), rel=1e-3)


def test_an_open_loops_ramp_lasts_as_long_as_its_long_requests():
    records = [record(0, n / 20, [20 + 10 * k for k in range(400 if n % 2 else 4)]) for n in range(160)]
    level = summarize(records, rate=20)
    assert (level.steady, level.output_tokens_per_s) == (True, pytest.approx(20 * 202, rel=0.01))
    assert not summarize(records[:3], rate=20).steady


@pytest.mark.parametrize("stream", [True, False])
def test_requests_that_are_longer_are_not_taken_to_have_queued(stream):
    rng, records, ends_s = random.Random(0), [], [0.0] * 32
    for client in list(range(32)) * 6:
        prompt, output = rng.choice([128, 128, 6000]), rng.choice([4, 4, 60])
        records.append(
            record(client, ends_s[client], [50 + prompt / 5 + 5 * n for n in range(output)], stream=stream)
        )
        records[-1].input_tokens, ends_s[client] = prompt, records[-1].end_s
    assert summarize(records, concurrency=32).effective_batch == pytest.approx(32, rel=0.02)


def test_one_round_has_no_steady_state_and_says_so():
    level = closed_loop(30, slots=6, rounds=1)
    assert (level.steady, level.output_tokens_per_s_ci95) == (False, None)
    assert level.output_tokens_per_s == pytest.approx(level.overall_output_tokens_per_s)
    assert "too short for a steady state" in render_levels([level])


def test_an_interval_is_as_wide_as_the_figures_wander():
    records = [record(0, n, [100 + 10 * (n // 2), 1000]) for n in range(16)]
    level = summarize(records, concurrency=1)
    assert (level.ttft_ms.mean, level.ttft_ms.ci95) == (135, pytest.approx(2.365 * 24.495 / 8**0.5, rel=1e-3))
    assert level.latency_ms.ci95 == 0


def test_a_chunk_of_several_tokens_gives_the_time_per_token():
    assert summarize([record(0, 0, [50, 90, 130], tokens=9)], concurrency=1).itl_ms.mean == 10


def test_failures_stay_out_of_the_figures_and_count_against_the_slo():
    records = [record(0, 0, [100]), record(1, 0, [5, 1000], failure=Failure.STREAM_ERROR)]
    level = summarize(records, concurrency=2, slo="ttft=1s")
    assert (level.failed, level.failures, level.output_tokens) == (1, {"stream_error": 1}, 1)
    assert (level.ttft_ms.mean, level.itl_ms, level.goodput.share) == (100, Stats(), 0.5)


def test_goodput_counts_the_requests_that_keep_every_bound():
    chunks = [[100, 110, 1000], [600, 610, 1000], [100, 110, 120], [100, 500, 1000]]
    records = [record(0, sum(c[-1] for c in chunks[:n]) / 1e3, chunks[n]) for n in range(4)]
    goodput = summarize(records, concurrency=1, slo="ttft=500ms,itl=100,share=25%").goodput
    assert (goodput.share, goodput.meets_slo) == (0.25, True)
    assert (goodput.requests_per_s, goodput.output_tokens_per_s) == pytest.approx(
        (1 / 3.12, 3 / 3.12), abs=1e-3
    )


@pytest.mark.parametrize(
    "text", ["", "ttft", "fast=1", "ttft=5%", "share=90%", "ttft=1,ttft=2", "ttft=1,share=99"]
)
def test_a_bad_slo_shows_an_example(text):
    with pytest.raises(InputError, match="ttft=500ms"):
        Slo.parse(text)


def steady_records(delay_ms=0):
    return [
        record(client, n, [delay_ms + 10, 1000], send_delay_ms=delay_ms)
        for n in range(9)
        for client in range(10)
    ]


@pytest.mark.parametrize(
    ("delay_ms", "audit", "plan", "knob"),
    [
        (0, Audit(cpu_cores=0.6, mean_lag_ms=9), {"concurrency": 10}, "valid"),
        (0, Audit(cpu_cores=0.85, mean_lag_ms=9), {"concurrency": 10}, "--processes"),
        (0, Audit(mean_lag_ms=300), {"concurrency": 10}, "--processes"),
        (600, Audit(connection_limit=4, open_files_limit=65536), {"concurrency": 10}, "--max-connections"),
        (600, Audit(connection_limit=4, open_files_limit=52), {"concurrency": 10}, "ulimit -n"),
        (0, Audit(workers=2, lost_workers=1), {"concurrency": 10}, None),
        (0, Audit(), {"rate": 10}, "valid"),
        (600, Audit(), {"rate": 10}, "--processes"),
    ],
)
def test_a_level_that_was_not_delivered_is_invalid_and_comes_first(delay_ms, audit, plan, knob):
    level = summarize(steady_records(delay_ms), audit, **plan)
    assert level.valid == (knob == "valid")
    if not level.valid:
        finding = diagnose(Evidence(levels=[closed_loop(32, slots=8), level]))[0]
        assert (finding.cause, finding.knob) == ("client_limited", knob)
        assert "! invalid" in render_levels([level])


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("levels", "cause", "words"),
    [
        ([(32, {"slots": 8})], "batch_size_cap", "8 of 32"),
        ([(1, {}), (2, {"slots": 1})], "batch_size_cap", "1 of 2"),
        ([(1, {}), (50, {}), (100, {"slots": 50})], "batch_size_cap", "50 of 100"),
        ([(32, {})], "healthy", "run at once"),
        ([(1, {}), (32, {})], "healthy", "still rises"),
        ([(1, {"ttft_ms": 400}), (32, {"ttft_ms": 400})], "healthy", "still rises"),
        ([(32, {"itl_ms": 40}), (64, {"itl_ms": 80})], "compute_saturated", "do not queue"),
        ([(1, {})], "undetermined", "one level"),
    ],
)
def test_timings_alone_tell_a_queue_from_a_full_device(stream, levels, cause, words):
    (finding,) = diagnose(Evidence(levels=[closed_loop(n, stream=stream, **server) for n, server in levels]))
    assert (finding.cause, words in finding.summary) == (cause, True), finding.summary


def test_a_queue_behind_unbroken_prefills_is_a_full_device():
    levels = [
        closed_loop(1, ttft_ms=200, tokens=20),
        closed_loop(32, slots=8, ttft_ms=200, tokens=20, itl_ms=80),
    ]
    assert diagnose(Evidence(levels=levels))[0].cause == "compute_saturated"


def test_a_known_server_gets_its_own_knob():
    assert (
        diagnose(Evidence(levels=[closed_loop(8, slots=2)], server=ServerKind.LLAMACPP))[0].knob
        == "--parallel"
    )


@pytest.mark.parametrize(
    ("kind", "first", "most", "least_found", "most_found", "is_bounded"),
    [
        (Search.KNEE, 1, 4096, 18, 20, True),
        (Search.KNEE, 200, 4096, 18, 20, True),
        (Search.KNEE, 1, 12, 12, 12, False),
        (Search.SLO, 1, 4096, 19, 20, True),
        (Search.SLO, 200, 4096, 19, 20, True),
        (Search.SLO, 1, 12, 12, 12, False),
    ],
)
def test_a_search_finds_a_server_of_twenty_slots(kind, first, most, least_found, most_found, is_bounded):
    levels, clients = [], first
    while clients:
        levels.append(closed_loop(int(clients), slots=20, slo="ttft=200ms,share=100%", tokens=40))
        clients = search.next_load(kind, levels, most, Slo())
    found = search.conclude(kind, levels, Slo())
    assert (least_found <= found.concurrency <= most_found, found.is_bounded) == (True, is_bounded), found
    loads = [level.concurrency for level in levels]
    assert len(loads) < 14 and len(loads) - len(set(loads)) <= 2 * (kind is Search.SLO)
    if kind is Search.SLO:
        assert (found.is_confirmed, loads.count(found.concurrency)) == (True, 2)
        assert found.interval.low <= 20 <= (found.interval.high or 20)


def test_a_search_gives_up_an_answer_that_the_longer_level_does_not_bear_out():
    levels, clients = [], 1
    while clients:
        is_longer = clients in [level.concurrency for level in levels]
        levels.append(closed_loop(int(clients), slots=17 if is_longer else 20, slo="ttft=60ms", tokens=40))
        clients = search.next_load(Search.SLO, levels, 4096, Slo())
    found = search.conclude(Search.SLO, levels, Slo())
    assert (found.concurrency, found.is_confirmed) == (17, True)
    assert found.interval.low <= 17 < found.interval.high


def test_an_slo_that_nothing_meets():
    levels = [closed_loop(1, slo="ttft=1ms")]
    assert search.next_load(Search.SLO, levels, 100, Slo()) is None
    assert search.conclude(Search.SLO, levels, Slo()).summary == "No level met the SLO."


def test_a_search_does_not_ask_again_for_a_level_that_was_invalid():
    levels = [
        closed_loop(clients, slots=20, slo="ttft=200ms,share=100%", tokens=40) for clients in (16, 32, 24)
    ]
    assert search.next_load(Search.SLO, levels[:2], 100, Slo()) == 24
    assert (
        search.next_load(Search.SLO, [*levels[:2], structs.replace(levels[2], valid=False)], 100, Slo()) == 16
    )
