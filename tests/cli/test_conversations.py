"""Sweeps, tunes, benchmarks and plans of conversations, and replies as agents get them."""

import asyncio
import itertools
import json
from collections import defaultdict

import pytest
from aiohttp import web

import batchscope
from tests.support.in_process import diagnose, diagnose_json
from tests.support.servers import Completions, serving

pytestmark = pytest.mark.usefixtures("without_plots", "virtual_clock")

TALK = ("--turns", 6, "--isl", 1500, "--osl", 12, "--think-time", "0.5-1.5")
LOAD = (*TALK, "--concurrency", 24, "--requests", 144)
SMALL_POOL = ("--max-kv-tokens", 60_000)


def sweep(folder, *flags):
    result = diagnose_json("sweep", "--device", "sim", *flags, "--out", folder)
    return result["levels"][-1], result["findings"][0]


def test_a_cache_that_keeps_every_conversation_is_at_its_ceiling(tmp_path):
    level, finding = sweep(tmp_path, *TALK, "--concurrency", "1,12")
    assert level["prefix_hit_rate"] == pytest.approx(level["prefix_hit_ceiling"], abs=0.01)
    assert level["prefix_hit_ceiling"] == pytest.approx(5 / 7, abs=0.08)
    assert (level["valid"], level["steady"], finding["cause"]) == (True, True, "healthy")
    assert level["conversations"]["live"] == pytest.approx(12, abs=0.2)
    assert level["thinking"] + level["audit"]["delivered_concurrency"] == pytest.approx(12, abs=0.2)
    first, second, *_ = level["conversations"]["turns"]
    assert (first["prefix_hit_rate"], second["mean_input_tokens"]) == (0, 3012)
    run = batchscope.load(tmp_path)
    assert run.conversations.turns.sum() == len(run.requests) == 8 + 36


@pytest.mark.parametrize(
    ("fault", "knob"), [(SMALL_POOL, "kv-tokens"), (["--no-prefix-cache"], "prefix-cache")]
)
def test_a_cache_that_misses_is_named_and_its_gain_holds(tmp_path, fault, knob):
    load = *LOAD[:-1], 288  # in fewer requests, the healthy level reads a tenth high
    (before, finding), (after, _) = sweep(tmp_path / "a", *load, *fault), sweep(tmp_path / "b", *load)
    assert (finding["cause"], knob in finding["knob"]) == ("prefix_cache_missed", True)
    gain = after["output_tokens_per_s"] / before["output_tokens_per_s"]
    assert finding["predicted_gain"]["throughput_ratio"]["best"] == pytest.approx(gain, rel=0.2)
    assert gain > 1.5


def test_under_arrivals_each_request_is_a_ready_conversations_next_turn(tmp_path):
    server = Completions()
    with serving(*server.routes) as url:
        load = ("--rate", 20, "--duration", 10, "--turns", 4, "--isl", 5, "--osl", 10, "--think-time", 1)
        (level,) = diagnose_json(
            "sweep", "--url", url, *load, "--session-header", "X-Talk", "--out", tmp_path
        )["levels"]
    assert (level["completed"], level["valid"]) == (200, True)
    assert 20 * 1.1 <= level["conversations"]["live"] + 3 < 20 * 2
    prompts = defaultdict(list)
    for headers, body in zip(server.headers, server.bodies, strict=True):
        prompts[headers["X-Talk"]] += [body["prompt"]] * (body["max_tokens"] == 10)
    pairs = [pair for each in prompts.values() for pair in itertools.pairwise(each)]
    assert len(pairs) > 120
    assert all(later.startswith(earlier + " a" * 10) for earlier, later in pairs)
    turns = batchscope.load(tmp_path).requests.sort_values("start_s").groupby("conversation")
    assert (turns.start_s.shift(-1) - turns.end_s.shift(0)).min() >= 0.999


def test_a_timed_traces_conversations_begin_on_time_and_wait_for_their_replies(tmp_path):
    rows = [
        {"session_id": name, "input_length": 10 * turn + 10, "output_length": 5} | when
        for name, start_ms in (("a", 0), ("b", 1000))
        for turn, when in enumerate([{"timestamp": start_ms}, {"delay": 4000}])
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    with serving(*Completions(token_s=0.1).routes) as url:
        done = diagnose(
            "sweep", "--url", url, "--dataset", tmp_path / "trace", "--speedup", 2, "--out", tmp_path / "run"
        )
    assert "2 conversations of 2 turns" in done.stderr
    assert "the replay takes 2 s or more" in done.stderr
    starts_s = batchscope.load(tmp_path / "run").requests.start_s
    assert sorted(starts_s - starts_s.min()) == pytest.approx([0, 0.5, 2.5, 3], abs=0.02)


def test_a_pause_does_not_outlast_its_level(tmp_path):
    with serving(*Completions().routes) as url:
        load = (
            "--concurrency",
            4,
            "--duration",
            5,
            "--osl",
            5,
            "--think-time",
            "0.1:9,9000:1",
            "--stagger",
            0,
        )
        started_s = batchscope.runtime.now_s()
        (level,) = diagnose_json("sweep", "--url", url, *load, "--out", tmp_path)["levels"]
        assert (level["valid"], batchscope.runtime.now_s() - started_s < 20) == (True, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--turns", 100, "--isl", 2000), "reaches 212,800 tokens"),
        (("--think-time", "soon"), "Bad value for --think-time"),
        (("--think-time", 1, "--rate", 5), "needs --turns"),
        (("--session-header", "X-Talk"), "needs HTTP, and --turns"),
        (("--turns", 2, "--session-header", "A: b"), "a header's name"),
    ],
)
def test_what_cannot_be_held_is_refused(tmp_path, flags, words):
    done = diagnose("sweep", "--device", "sim", *flags, "--out", tmp_path / "run")
    assert (done.returncode, words in " ".join(done.stderr.split())) == (2, True), done.stderr


def test_a_tune_a_plan_and_a_sweep_agree_on_either_side_of_the_cliff(tmp_path):
    tuned = diagnose_json("tune", *LOAD, "--max-kv-tokens", "60000,400000", "--out", tmp_path / "tune")
    small, large = tuned["trials"]
    swept, _ = sweep(tmp_path / "run", *LOAD)
    assert large["output_tokens_per_s"] == pytest.approx(swept["output_tokens_per_s"], rel=0.15)
    assert small["prefix_hit_rate"] < 0.2 < 0.65 < large["prefix_hit_rate"]
    below, above = diagnose_json(
        "plan", "--model", "llama-3.1-8b", "--gpu", "h100", *TALK, "--concurrency", "24,400"
    )["levels"]
    assert below["output_tokens_per_s"] == pytest.approx(swept["output_tokens_per_s"], rel=0.2)
    assert (below["prefix_hit_rate"], above["prefix_hit_rate"]) == (pytest.approx(5 / 7, abs=0.01), 0)


def test_a_benchmark_holds_whole_conversations():
    run = diagnose_json("bench", "--device", "sim", "--turns", 4, "--isl", 100, "--osl", 10, "--requests", 12)
    assert (run["completed"], run["concurrency"], run["mean_input_tokens"]) == (12, 3, 100 + 1.5 * 110)


@pytest.mark.parametrize(
    ("deltas", "ttft_ms"),
    [([None] * 40, 410), ([{"reasoning_content": "r"}] * 40, 10)],
    ids=["hidden", "streamed"],
)
@pytest.mark.parametrize("answer", [{"content": "a"}, {"tool_calls": [{"index": 0}]}], ids=["text", "tool"])
def test_reasoning_does_not_shrink_the_gaps_between_tokens(tmp_path, deltas, ttft_ms, answer):
    async def chat(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for delta in [*deltas, *[answer] * 10]:
            await asyncio.sleep(0.01)
            if delta:
                await response.write(b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta}]}).encode())
        usage = {"prompt_tokens": 8, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 2}}
        usage["completion_tokens_details"] = {"reasoning_tokens": 40}
        last = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}
        await response.write(b"data: %b\n\n" % json.dumps(last).encode())
        return response

    with serving(Completions().routes[0], web.post("/v1/chat/completions", chat)) as url:
        load = ("--concurrency", "1,8", "--isl", 8, "--osl", 50, "--slo", "itl=5ms")
        result = diagnose_json("sweep", "--url", f"{url}/v1/chat/completions", *load, "--out", tmp_path)
    level = result["levels"][-1]
    times_ms = [level[name]["mean"] for name in ("itl_ms", "ttft_ms", "first_answer_ms")]
    assert times_ms == pytest.approx([10, ttft_ms, 410], abs=1)
    assert (level["goodput"]["share"], level["prefix_hit_rate"], level["decoding"] > 7) == (0, 0.25, True)


def test_a_replay_ends_with_its_last_request_and_a_ready_conversation_takes_the_next_arrival(tmp_path):
    rows = [
        {"session_id": x, "timestamp": ms, "prompt": "a b"} for x, ms in (("a", 0), ("a", 0), ("b", 3.6e6))
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    with serving(*Completions().routes) as url:
        flags, started_s = ("sweep", "--url", url, "--osl", 4), batchscope.runtime.now_s()
        diagnose_json(*flags, "--dataset", tmp_path / "trace", "--requests", 2, "--out", tmp_path / "a")
        assert batchscope.runtime.now_s() - started_s < 60
        diagnose_json(
            *flags,
            "--turns",
            4,
            "--rate",
            4,
            "--arrivals",
            "constant",
            "--requests",
            8,
            "--warmup",
            0,
            "--out",
            tmp_path / "b",
        )
    assert list(batchscope.load(tmp_path / "b").requests.turn) == [1, 2, 3, 4] * 2


def test_a_message_that_an_error_repeats_is_not_kept(tmp_path):
    secret = "Ann Lee\nDOB 1970\nHIV positive\nSSN 123"
    (tmp_path / "data").write_text(json.dumps({"messages": [{"role": "user", "content": secret}]}))

    async def echo(request):
        return web.Response(status=400, text=(await request.json())["messages"][0]["content"])

    with serving(Completions().routes[0], web.post("/v1/chat/completions", echo)) as url:
        done = diagnose(
            "sweep", "--url", url, "--dataset", tmp_path / "data", "--warmup", 0, "--out", tmp_path / "run"
        )
    kept = done.stderr + "".join(path.read_text() for path in tmp_path.glob("run/*.json*"))
    assert ("(hidden)" in kept, "HIV" in kept, "Ann" in kept) == (True, False, False)


def test_a_plan_takes_the_mean_pause_and_the_replies_that_are_asked_for(tmp_path):
    plan = ("plan", "--model", "llama-3.1-8b", "--gpu", "h100", "--concurrency", 64, "--osl", 30)
    rates = {
        diagnose_json(*plan, "--think-time", x)["levels"][0]["output_tokens_per_s"]
        for x in ("10", "1:9,91:1")
    }
    assert list(rates) == [pytest.approx(64 * 30 / 10, rel=0.05)]
    (tmp_path / "data").write_text(json.dumps({"turns": [{"input_length": 10, "output_length": 1}] * 3}))
    assert "50 tokens in and 30 out" in " ".join(
        diagnose(*plan, "--dataset", tmp_path / "data").stdout.split()
    )


def test_every_request_is_in_a_row_of_the_turns_and_clients_that_pause_are_told_of(tmp_path):
    load = "--turns", 6, "--isl", 1500, "--osl", 16, "--think-time", 1, "--concurrency", 8
    level, finding = sweep(tmp_path, *load)
    assert sum(each["completed"] for each in level["conversations"]["turns"]) == level["completed"] == 24
    assert "1 request was running, from 8 clients that paused 88% of the time" in finding["summary"]
    assert f"on average {level['effective_batch']:.1f} of 8 clients were generating" in finding["evidence"]


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (("--concurrency", "2,8"), "from 2 to 8 clients,"),
        (("--concurrency", "8,32", "--think-time", 0.55), "from 2 to 8 requests in flight,"),
        (("--rate", "10,40", "--arrivals", "constant"), "from 2 to 8 requests in flight,"),
    ],
    ids=["closed", "pausing", "open"],
)
def test_a_curve_counts_clients_only_where_each_has_a_request_in_flight(tmp_path, load, words):
    _, finding = sweep(tmp_path, *load, "--isl", 16, "--osl", 32, "--duration", 5)
    assert any(each.startswith(words) for each in finding["evidence"]), finding["evidence"]
