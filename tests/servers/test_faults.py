"""One fault on each real server: the protocols under it, its diagnosis, and its fix."""

import pytest

import batchscope
from tests.servers.recipes import Setup
from tests.servers.rig import running

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1200), pytest.mark.usefixtures("without_plots")]

CLIENTS = 8
FAULTS = {
    "vllm": (Setup("vllm", {"--max-num-seqs": "2"}), "batch_size_cap", "--max-num-seqs"),
    "sglang": (
        Setup("sglang", {"--max-total-tokens": "20000", "--max-running-requests": "2"}),
        "batch_size_cap",
        "--max-running-requests",
    ),
    "triton": (
        Setup("triton", machine={"STANDIN_PRE_MS": "300"}),
        "frontend_serialized",
        "preprocessing_instance_count",
    ),
    "llamacpp": (Setup("llamacpp", {"--parallel": "1"}), "batch_size_cap", "--parallel"),
    "ollama": (Setup("ollama", {"OLLAMA_NUM_PARALLEL": "1"}), "batch_size_cap", "OLLAMA_NUM_PARALLEL"),
}
OPENAI = ("openai-completions", "openai-chat")
PROTOCOLS = dict.fromkeys(FAULTS, OPENAI) | {"triton": ("triton-generate", "triton-grpc")}


def sweep(server, out, protocol=None, **load):
    return batchscope.sweep(
        url=server.grpc_url if protocol == "triton-grpc" else server.url,
        metrics_url=server.launch.metrics_port and server.metrics_url,
        server_log=server.log,
        protocol=protocol,
        out=out,
        **load,
    )


def load(server, out):
    return sweep(server, out, concurrency=CLIENTS, requests=3 * CLIENTS, isl=16, osl=24)


@pytest.fixture(scope="module", params=FAULTS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def faulty(name, prepare):
    with running(prepare(FAULTS[name][0])) as server:
        yield server


@pytest.fixture(scope="module")
def before(faulty, tmp_path_factory):
    return batchscope.analyze(load(faulty, tmp_path_factory.mktemp("run")).folder, faulty.script)


def fault_in(run, name):
    return next(finding for finding in run.findings if finding.cause == FAULTS[name][1])


def test_the_fault_is_named_with_its_setting(name, before):
    assert (before.levels.completed[0], before.levels.failed[0]) == (3 * CLIENTS, 0)
    assert FAULTS[name][2] in fault_in(before, name).change.set


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("which", [0, 1])
def test_each_protocol_gets_whole_replies(name, faulty, which, stream, tmp_path):
    protocol = PROTOCOLS[name][which]
    run = sweep(faulty, tmp_path, protocol, concurrency=2, requests=4, isl=64, osl=12, stream=stream)
    requests = run.requests
    assert len(requests) == 4 and requests.failure.isna().all()
    assert requests.ttft_ms.notna().all() == stream
    if name == "ollama":  # it cannot be told to go on past the end of its text
        assert requests.output_tokens.between(1, 12).all()
    else:
        assert list(requests.output_tokens) == [12] * 4
    if name != "triton":  # which counts nothing
        assert not requests.output_tokens_estimated.any()
        assert requests.input_tokens.mean() == pytest.approx(64, rel=0.15)


def test_the_fix_starts_the_server_and_lets_more_run(name, before, prepare, tmp_path):
    finding = fault_in(before, name)
    fixed = prepare(FAULTS[name][0].changed(finding.change) if finding.change.where else FAULTS[name][0])
    if not finding.change.where:
        fixed.script.write_text(finding.command)
    with running(fixed):
        after = load(fixed, tmp_path)
    assert after.levels.failed[0] == 0
    assert after.levels.effective_batch[0] > 1.5 * before.levels.effective_batch[0]
    assert after.levels.ttft_ms_mean[0] < before.levels.ttft_ms_mean[0]


def test_an_engine_that_hangs_is_named(prepare, tmp_path):
    server = prepare(Setup("vllm", machine={"STANDIN_HANG_AFTER": "150"}))
    with running(server), pytest.raises(batchscope.BatchscopeError):
        batchscope.sweep(url=server.url, concurrency=4, duration=20, osl=32, stall_timeout=4, out=tmp_path)
    assert batchscope.load(tmp_path).findings[0].cause == "engine_stalled"
