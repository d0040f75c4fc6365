"""The advice names the option that binds, as the server that was seen spells it."""

import pytest

from tests.support import lines
from tests.support.reading import findings_of, read, settings_of, top

CAPPED = lines.vllm_run(*[(32, 68, 5)] * 6)
FULL = lines.vllm_run((20, 40, 98), (21, 39, 99), (19, 41, 97), (20, 40, 99))
QUIET = lines.vllm_run(*[(8, 0, 1)] * 6, prompt=100)
SGLANG = "sglang serve --model-path m"


def decodes(running, queue, usage, **options):
    return [lines.sglang_decode(running, queue, usage, at=at, **options) for at in range(25)]


@pytest.mark.parametrize(
    ("launch", "log", "command"),
    [
        (
            "vllm serve m --max-num-seqs 256 --max-num-active-seqs 32",
            CAPPED,
            "vllm serve m --max-num-seqs 256 --max-num-active-seqs 128",
        ),
        (
            "vllm serve m --max-num-seqs 48 --max-num-active-seqs 32",
            CAPPED,
            "vllm serve m --max-num-seqs 128 --max-num-active-seqs 128",
        ),
        (
            "vllm serve m --gpu-memory-utilization 0.8 --kv-cache-memory-bytes 8G",
            FULL,
            "vllm serve m --gpu-memory-utilization 0.8",
        ),
        ("vllm serve m -O0 --port 1", QUIET, "vllm serve m --port 1"),
        ("vllm serve m --optimization-level 0", QUIET, "vllm serve m"),
        (
            f"{SGLANG} --max-running-requests 256 --max-running-requests-cap 32",
            decodes(32, 68, 0.05),
            f"{SGLANG} --max-running-requests 256 --max-running-requests-cap 128",
        ),
        (
            f"{SGLANG} --attn-dp-size 4 --max-running-requests 128",
            decodes(32, 24, 0.05),
            f"{SGLANG} --attn-dp-size 4 --max-running-requests 256",
        ),
        (
            f"{SGLANG} --dp-size 2 --enable-dp-attention --max-running-requests 64",
            decodes(32, 24, 0.05),
            f"{SGLANG} --dp-size 2 --enable-dp-attention --max-running-requests 128",
        ),
        (f"{SGLANG} --disable-decode-cuda-graph", decodes(8, 0, 0.01, graph=False), SGLANG),
        (f"{SGLANG} --disable-cuda-graph", decodes(8, 0, 0.01, graph=False), SGLANG),
        (f"{SGLANG} --cuda-graph-backend-decode disabled", decodes(8, 0, 0.01, graph=False), SGLANG),
    ],
)
def test_the_command_changes_the_option_that_binds(launch, log, command):
    assert top(launch, *log).command == command


def test_an_unset_fraction_is_all_the_memory_in_a_recent_vllm():
    recent, old = (
        top(f"pip install vllm=={v}", "vllm serve m --port 1", *FULL) for v in ("0.36.0", "0.11.0")
    )
    assert (recent.change, old.change.set) == (None, {"--gpu-memory-utilization": "0.95"})


def test_room_that_is_already_made_is_not_advised():
    assert "--kv-cache-dtype" in top("vllm serve m", *FULL).fix
    assert "--kv-cache-dtype" not in top("vllm serve m --kv-cache-dtype fp8", *FULL).fix


@pytest.mark.parametrize(
    ("text", "is_off"),
    [
        ("""vllm serve m --compilation-config '{"cudagraph_mode": "NONE"}'""", True),
        ("vllm serve m -cc.cudagraph_mode=NONE", True),
        ("""vllm serve m --compilation-config '{"cudagraph_mode": "PIECEWISE"}' -O3""", False),
        (
            "non-default args: {'compilation_config': {'cudagraph_mode': <CUDAGraphMode.NONE: 0>, 'a': 1}}",
            True,
        ),
        ("non-default args: {'compilation_config': {'cudagraph_mode': None, 'a': 1}}", False),
        ("with config: model='m', enforce_eager=False, x={'cudagraph_mode': <CUDAGraphMode.NONE: 0>}", False),
    ],
)
def test_graphs_are_off_only_where_an_option_turns_them_off(text, is_off):
    assert (settings_of(text).cuda_graphs is False) == is_off


@pytest.mark.parametrize(
    ("usage", "knob"),
    [
        ("#window_1024 token: 9, window_1024 token usage", "--swa-full-tokens-ratio"),
        ("#swa token: 9, swa token usage", "--swa-full-tokens-ratio"),
        ("mamba num: 37, mamba usage", "--max-mamba-cache-size"),
    ],
)
def test_a_hybrid_models_fullest_pool_is_named(usage, knob):
    log = [
        each.replace("token usage: 0.20,", f"full token usage: 0.20, {usage}: 0.99,")
        for each in decodes(37, 43, 0.2)
    ]
    finding = top(*log)
    assert (finding.cause, finding.knob) == ("kv_pool_exhausted", knob)


def test_automatic_slots_go_on_sharing_the_context():
    scrape = "llamacpp:requests_processing 4\nllamacpp:requests_deferred 12"
    automatic = top("n_parallel is set to auto, using n_parallel = 4 and kv_unified = true", scrape)
    assert automatic.change.set == {"--parallel": "16", "--kv-unified": None}
    assert top("llama-server -np 4 -c 8192", scrape).change.set == {"--parallel": "16", "--ctx-size": "32768"}


def test_the_rust_front_ends_log_gives_the_python_ones_finding():
    words = {
        "throughput": "tput",
        "tokens/s": "toks/s",
        "Running": "Reqs Running",
        " reqs": "",
        "usage": "used",
    }
    rust = "\n".join(CAPPED)
    for old, new in words.items():
        rust = rust.replace(old, new)
    started = 'Launching Rust frontend: vllm-rs frontend --args-json {"max_num_seqs": 32, "port": 1}'
    assert top(started, rust) == top("non-default args: {'max_num_seqs': 32, 'port': 1}", *CAPPED)


def ollama_log(slots, took, *, every_s=2, route="/api/chat"):
    return [
        f'msg="server config" env="map[OLLAMA_MAX_QUEUE:512 OLLAMA_NUM_PARALLEL:{slots}]"',
        *(
            f"slot launch_slot_: id  0 | task {n} | processing task\n"
            f"slot      release: id  0 | task {n} | stop processing: n_tokens = 259, truncated = 0\n"
            f"[GIN] 2026/09/20 - {lines.clock(int(every_s * n))} | 200 | {took:>13} | ::1 | "
            f'POST     "{route}"'
            for n in range(100)
        ),
    ]


@pytest.mark.parametrize(("took", "active"), [("16.02s", 8), ("1m4.5s", 32)])
def test_ollamas_queue_shows_in_its_requests_durations(took, active):
    (finding,) = findings_of(*ollama_log(1, took))
    assert (finding.cause, finding.change.set) == ("batch_size_cap", {"OLLAMA_NUM_PARALLEL": str(active)})


@pytest.mark.parametrize(
    "log",
    [
        ollama_log(1, "295.1ms", every_s=0.3),
        ollama_log(1, "1.99s"),
        ollama_log(8, "16s"),
        ollama_log(1, "16s", route="/api/pull"),
    ],
)
def test_ollama_with_a_slot_for_each_request_has_no_queue(log):
    assert not any(sample.waiting for each in read(*log).logs for sample in each.samples)


@pytest.mark.parametrize(
    ("start", "knob"),
    [
        (f"{SGLANG} --cuda-graph-max-bs 8", "--cuda-graph-max-bs"),
        ("server_args=ServerArgs(cuda_graph_max_bs=8, tp_size=1)", "--cuda-graph-max-bs"),
        (f"pip install sglang==0.5.6\n{SGLANG}", "--cuda-graph-max-bs"),
        ("server_args={'cuda_graph_max_bs_decode': 8, 'tp_size': 1}", "--cuda-graph-max-bs-decode"),
    ],
)
def test_the_graphs_flag_is_spelled_for_the_version(start, knob):
    log = (
        lines.sglang_decode(8, 0, 0.1, output=800),
        lines.sglang_decode(9, 0, 0.1, output=300, graph=False, at=1),
    )
    assert list(top(start, *log).change.set) == [knob]


@pytest.mark.parametrize("running", [23, 31, 32])
def test_a_plateau_that_reservations_cannot_explain_is_a_limit_at_any_size(running):
    assert (
        top("max_total_num_tokens=430000, context_len=32768, a=1", *decodes(running, 69, 0.1)).cause
        == "batch_size_cap"
    )


def test_a_front_ends_gain_needs_the_load_that_it_hides():
    evidence = "vllm serve m --max-num-queued-reqs 8", *QUIET
    assert "--concurrency" in top(*evidence).predicted_gain.missing
    assert top(*evidence, clients=32).predicted_gain.throughput_ratio.low > 1.5
