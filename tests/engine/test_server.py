"""`diagnose serve`, over HTTP."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from tests.engine.clients import CHAT, COMPLETIONS, TRITON, post_and_hold
from tests.support import in_process
from tests.support.processes import diagnose, diagnose_json, has_ended, serve, wait_until


@pytest.fixture(scope="module")
def sim():
    """The simulator counts up: after token 10 come " t11", " t12", ..."""
    with serve("--device", "sim", "--max-kv-tokens", 25_600, "--tokens-per-block", 64) as server:
        yield server


@pytest.fixture(scope="module")
def real(smol):
    with serve("--device", "cpu") as server:
        yield server


def test_start_up_prints_the_memory_budget(sim):
    assert "Memory budget on simulated NVIDIA H100" in sim.startup
    assert "400 blocks x 64 = 25,600 tokens" in sim.startup


@pytest.mark.parametrize("prompt", ["a b t10", ["a b t10"], [5, 6, 10], [[5, 6, 10]]])
def test_a_completion(sim, prompt):
    status, body = sim.call(COMPLETIONS, {"prompt": prompt, "max_tokens": 3})
    assert (status, body["object"], body["model"]) == (200, "text_completion", "llama-3.1-8b")
    assert body["choices"] == [
        {"index": 0, "text": " t11 t12 t13", "logprobs": None, "finish_reason": "length"}
    ]
    counts = {"prompt_tokens": 3, "completion_tokens": 3, "total_tokens": 6}
    assert body["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}


@pytest.mark.parametrize("usage", [True, False])
def test_a_streamed_chat(sim, usage):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a t10"}]}]
    request = {"messages": messages, "max_completion_tokens": 2, "stream": True}
    first, second, *rest = sim.events(CHAT, request | {"stream_options": {"include_usage": usage}})
    assert first["object"] == "chat.completion.chunk"
    assert [
        (chunk["choices"][0]["delta"], chunk["choices"][0]["finish_reason"]) for chunk in (first, second)
    ] == [
        ({"role": "assistant", "content": " t11"}, None),
        ({"content": " t12"}, "length"),
    ]
    assert rest.pop() == "[DONE]"
    assert [(chunk["choices"], chunk["usage"]["total_tokens"]) for chunk in rest] == [([], 4)] * usage


def test_a_stop_string_ends_the_text_and_the_request(sim):
    _, body = sim.call(COMPLETIONS, {"prompt": [10], "max_tokens": 20_000, "stop": "2 t13"})
    assert (body["choices"][0]["text"], body["choices"][0]["finish_reason"]) == (" t11 t1", "stop")
    assert body["usage"]["completion_tokens"] == 3
    wait_until(lambda: sim.metric("kv_blocks_used") == 0)


ASKING = {
    COMPLETIONS: {"prompt": [10], "max_tokens": 4},
    CHAT: {"messages": [{"role": "user", "content": "t10"}], "max_tokens": 4},
    TRITON: {"text_input": "t10", "max_tokens": 4},
}


@pytest.mark.parametrize("path", ASKING)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("response_format", {"type": "json_object"}),
        ("guided_json", {}),
        ("guided_decoding_guide", "a|b"),
        ("structured_outputs", {"choice": ["a"]}),
        ("repetition_penalty", 1.2),
        ("use_beam_search", True),
        ("tool_choice", "required"),
        ("length_penalty", 2),
        ("a_field_of_next_year", 0),
        ("min_tokens", 5),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(sim, path, name, value):
    status, body = sim.call(path, ASKING[path] | {name: value})
    assert (status, name in str(body["error"])) == (400, True)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop_token_ids": [13]}, " t11 t12"),
        ({"stop_token_ids": [13], "ignore_eos": True}, " t11 t12"),
        ({"max_completion_tokens": 1}, " t11"),
        ({"min_tokens": 4, "ignore_eos": True}, " t11 t12 t13 t14"),
        ({"model": "llama-3.1-8b", "user": "a", "repetition_penalty": 1.0, "best_of": 1}, " t11 t12 t13 t14"),
        ({"guided_json": None, "response_format": {"type": "text"}, "logprobs": False}, " t11 t12 t13 t14"),
    ],
)
def test_a_field_that_is_taken_has_its_effect(sim, fields, text):
    assert sim.call(COMPLETIONS, ASKING[COMPLETIONS] | fields)[1]["choices"][0]["text"] == text


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "gpt-4"}, 404, "'gpt-4' is not served here: llama-3.1-8b is"),
        ({"min_tokens": 3, "stop": "t12"}, 400, "min_tokens"),
        ({"stop_token_ids": [-1]}, 400, "stop_token_ids"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, 400, "function"),
        ({"tools": [{"type": "function"}], "tool_choice": "required"}, 400, "tool_choice"),
    ],
)
def test_a_chat_that_cannot_be_served_as_asked(sim, fields, status, words):
    got, body = sim.call(CHAT, ASKING[CHAT] | fields)
    assert (got, words in body["error"]["message"]) == (status, True)


def test_usage_comes_with_every_chunk_on_request(sim):
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    *chunks, _ = sim.events(COMPLETIONS, ASKING[COMPLETIONS] | options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4]


def test_tritons_routes(sim):
    request = {"text_input": "t10", "max_tokens": 2}
    assert sim.call(TRITON, request)[1]["text_output"] == "t10 t11 t12"
    nested = {
        "text_input": "t10",
        "parameters": {"max_tokens": 9, "end_id": 13, "exclude_input_in_output": True},
    }
    assert sim.call(TRITON, nested)[1]["text_output"] == " t11 t12"
    streamed = sim.events(TRITON + "_stream", request | {"stream": True, "bad_words": "", "stop_words": ""})
    assert [event["text_output"] for event in streamed] == [" t11", " t12"]
    assert [event["text_output"] for event in sim.events(TRITON + "_stream", request)] == ["t10 t11 t12"]


def test_every_output_of_the_simulator_says_so(sim):
    bodies = [sim.call(path)[1] for path in ("/health", "/v1/models", "/missing")]
    for path, request in ASKING.items():
        bodies.append(sim.call(path, request)[1])
        events = sim.events(path + "_stream" * (path == TRITON), request | {"stream": True, "max_tokens": 2})
        bodies += [event for event in events if event != "[DONE]"]
    assert [body["simulated"] for body in bodies] == [True] * 12
    assert sim.metric("kv_blocks_max", simulated="true") == 400


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (
            COMPLETIONS,
            {"prompt": [1] * 25_000, "max_tokens": 601, "stream": True},
            "25601 tokens .* holds 25600",
        ),
        (TRITON, {"text_input": "a", "max_tokens": 30_000}, "30001 tokens .* holds 25600"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": [128_256]}, "Token id 128256"),
        (COMPLETIONS, {"prompt": [-1]}, "Token id -1"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "one prompt"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "at least 1"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 10**30}, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "temperature": -1}, "temperature"),
        (COMPLETIONS, {"prompt": "a", "n": 2, "logprobs": 0}, "n, logprobs"),
        (COMPLETIONS, b"{not json", "Bad request body"),
        (COMPLETIONS, b'{"prompt": "\xff"}', "Bad request body"),
        (COMPLETIONS, {"prompt": "a", "stop": "x" * 1025}, "1024.*stop"),
        (COMPLETIONS, {"prompt": "a", "stop": ["x" * 1025]}, "1024.*stop"),
        (TRITON, {"text_input": "a", "max_tokens": 1, "stop_words": "x" * 1025}, "1024.*stop_words"),
        (CHAT, {"messages": []}, "empty"),
        (CHAT, {"prompt": "a"}, "messages"),
        (TRITON, {"text_input": "a"}, "max_tokens"),
        (TRITON, {"text_input": "a", "max_tokens": 1, "stream": True}, "generate_stream"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(sim, path, body, message):
    status, reply = sim.call(path, body)
    assert status == 400
    assert re.search(message, reply["error"] if path == TRITON else reply["error"]["message"])


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_a_running_and_a_waiting_request(sim, stream):
    aborts = sim.metric("requests_total", outcome="abort")
    request = {
        "prompt": [1] * 100,
        "max_tokens": 25_000,
        "stream": stream,
    }  # minutes of work, and most of the pool
    with post_and_hold(sim, request):
        wait_until(lambda: sim.metric("kv_blocks_used") > 0)
        with post_and_hold(sim, request):
            wait_until(lambda: sim.metric("waiting_requests") == 1)
        wait_until(lambda: sim.metric("active_requests") == 1)
    wait_until(lambda: sim.metric("kv_blocks_free") == 400)
    assert sim.metric("requests_total", outcome="abort") == aborts + 2


def test_concurrent_requests_each_get_their_own_tokens(sim):
    def complete(start):
        return sim.call(COMPLETIONS, {"prompt": [start], "max_tokens": 20})[1]["choices"][0]["text"]

    with ThreadPoolExecutor(30) as pool:
        texts = list(pool.map(complete, range(0, 3000, 100)))
    assert texts == ["".join(f" t{start + n}" for n in range(1, 21)) for start in range(0, 3000, 100)]


def test_a_real_chat_ends_at_eos_unless_told_to_ignore_it(real):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one short sentence."}]
    request = {"messages": messages, "temperature": 0, "max_tokens": 20}
    _, body = real.call(CHAT, request)
    choice = body["choices"][0]
    assert "Paris" in choice["message"]["content"]
    assert (choice["finish_reason"], "simulated" in body) == ("stop", False)
    assert body["usage"]["completion_tokens"] < 20
    chunks = real.events(CHAT, request | {"stream": True})[:-1]
    assert (
        "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == choice["message"]["content"]
    )
    assert real.call(CHAT, request | {"ignore_eos": True})[1]["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize(("words", "message"), [(9000, "needs 9001 tokens"), (10**6, "4999999 characters")])
def test_an_overlong_text_is_refused_with_both_numbers(real, words, message):
    status, body = real.call(COMPLETIONS, {"prompt": " ".join(["word"] * words)})
    assert status == 400
    assert re.search(f"{message}.* 8192", body["error"]["message"])


def test_a_seed_repeats_real_sampling(real):
    def text(seed):
        request = {
            "prompt": "Once upon a time",
            "max_tokens": 10,
            "temperature": 1.3,
            "top_k": 50,
            "seed": seed,
        }
        return real.call(COMPLETIONS, request)[1]["choices"][0]["text"]

    assert text(1) == text(1) != text(-(10**30))


@pytest.mark.parametrize("protocol", ["openai-completions", "openai-chat", "triton-generate"])
def test_a_sweep_sends_prompts_of_exact_length_to_a_real_tokenizer(real, tmp_path, protocol):
    flags = ["--concurrency", 3, "--requests", 6, "--isl", 50, "--osl", 3, "--out", tmp_path]
    diagnose_json("sweep", "--url", real.url, "--protocol", protocol, *flags)
    records = [json.loads(line) for line in (tmp_path / "requests.jsonl").read_text().splitlines()]
    assert [(record["input_tokens"], record["output_tokens"]) for record in records] == [(50, 3)] * 6


@pytest.mark.parametrize(
    ("log_format", "knob"), [("jsonl", "--max-kv-tokens"), ("triton", "max_tokens_in_paged_kv_cache")]
)
def test_the_iteration_log_can_be_diagnosed_beside_a_sweep(
    virtual_clock, without_plots, tmp_path, log_format, knob
):
    log, run = tmp_path / "steps.log", tmp_path / "run"
    flags = ["--max-kv-tokens", 256, "--iteration-log", log, "--iteration-log-format", log_format]
    with in_process.serve("--device", "sim", *flags) as server:
        load = ["--concurrency", "8,16", "--requests", 80, "--isl", 40, "--osl", 16]
        alone = in_process.diagnose_json("sweep", "--url", server.url, *load, "--out", run)
    assert (alone["findings"][0]["cause"], "/metrics" in alone["findings"][0]["at"]) == (
        "kv_pool_exhausted",
        True,
    )
    findings = in_process.diagnose_json("analyze", run, log)["findings"]
    finding = next(each for each in findings if each["at"].startswith(str(log)))
    assert findings[0]["cause"] == "kv_pool_exhausted"
    assert (finding["cause"], finding["knob"], finding["simulated"]) == ("kv_pool_exhausted", knob, True)
    assert "at concurrency 16" in finding["basis"]
    assert all("simulated" in line.lower() for line in log.read_text().splitlines())


def test_a_port_in_use_is_named(sim):
    done = diagnose("serve", "--device", "sim", "--port", urlsplit(sim.url).port)
    assert (done.returncode, "Address already in use" in done.stderr) == (2, True)


def test_when_the_core_dies_open_requests_get_an_error():
    with serve("--device", "sim") as server:
        response = server.open(COMPLETIONS, {"prompt": [1], "max_tokens": 20_000, "stream": True})
        with response:
            response.readline()
            (core,) = psutil.Process(server.process.pid).children()
            core.kill()
            assert b"The engine core was killed by signal 9" in response.read()
        assert server.process.wait(30) == 3


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0), (signal.SIGKILL, -9)]
)
def test_the_core_ends_with_the_server(sent, status):
    with serve("--device", "sim") as server:
        children = psutil.Process(server.process.pid).children()
        server.process.send_signal(sent)
        assert server.process.wait(30) == status
        assert "Traceback" not in server.process.stderr.read()
        wait_until(lambda: all(map(has_ended, children)))
