"""`diagnose serve --grpc-port`, through NVIDIA's own client."""

import signal
import subprocess
import sys
from urllib.parse import urlsplit

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from batchscope.engine.server import ensemble
from batchscope.engine.server.spawn import spawn_server
from batchscope.extras import install_command
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from tests.engine.clients import LONG, connect, open_stream
from tests.support.processes import diagnose, serve, wait_until


@pytest.fixture(scope="module")
def sim():
    """The simulator counts up: after token 10 come " t11", " t12", ..."""
    with serve("--device", "sim", "--grpc-port", 0, "--max-kv-tokens", 64_000) as server:
        yield server
        server.process.terminate()
        assert server.process.stderr.read() == ""


@pytest.fixture
def stream(sim):
    with open_stream(sim) as stream:
        yield stream


def summary(result):
    response = result.get_response()
    final = response.parameters["triton_final_response"].bool_param
    return response.id, result.as_numpy("text_output")[0].decode(), final


def exchange(server, *requests):
    """The bare messages, which say more than tritonclient passes on."""
    with grpc.insecure_channel(urlsplit(server.grpc_url).netloc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return list(stub.ModelStreamInfer(iter(requests), timeout=30))


def test_health_and_metadata(sim):
    with connect(sim) as client:
        assert (client.is_server_live(), client.is_server_ready()) == (True, True)
        assert (client.is_model_ready("ensemble"), client.is_model_ready("other")) == (True, False)
        assert list(client.get_server_metadata().extensions) == ["simulated"]
        inputs = {i.name: (i.datatype, list(i.shape)) for i in client.get_model_metadata("ensemble").inputs}
        with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*serves 'ensemble'"):
            client.get_model_metadata("other")
        with pytest.raises(InferenceServerException, match="Use ModelStreamInfer"):
            client.infer("ensemble", [])
    assert set(inputs) >= set(ensemble.Inputs.__struct_fields__)
    assert (inputs["max_tokens"], inputs["stop_words"]) == (("INT32", [-1, 1]), ("BYTES", [-1, -1]))


def test_the_tensors_that_tensorrt_llms_client_sends(stream):
    habit = {"beam_width": 1, "temperature": 1.0, "end_id": 2, "pad_id": 2, "bad_words": [""]}
    penalties = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    stream.send("a", max_tokens=9, stream=False, stop_words=["never", " t13"], **habit, **penalties)
    stream.client.stop_stream()  # waits for the end
    result = stream.receive()
    assert summary(result) == ("a", "t10 t11 t12", True)
    assert result.get_response().parameters["simulated"].bool_param
    assert result.as_numpy("num_output_tokens") is None


@pytest.mark.parametrize(("streamed", "counts"), [(True, [(3, 1), (3, 1)]), (False, [(3, 2)])])
def test_token_counts(stream, streamed, counts):
    flags = {"return_num_input_tokens": True, "return_num_output_tokens": True}
    stream.send(text_input="é b t10", stream=streamed, seed=np.array([[2**63]], np.uint64), **flags)
    results = [stream.receive() for _ in counts]
    assert [(*r.as_numpy("num_input_tokens"), *r.as_numpy("num_output_tokens")) for r in results] == counts


def test_naming_outputs_leaves_the_others_out(stream):
    stream.send(outputs=["num_output_tokens"], return_num_output_tokens=True)
    assert [output.name for output in stream.receive().get_response().outputs] == ["num_output_tokens"]


def test_a_second_request_on_a_stream_runs_beside_the_first(stream):
    stream.send("long", text_input="t100", max_tokens=LONG, stream=True)
    seen = [summary(stream.receive())]
    stream.send("short", max_tokens=3, stream=True)
    while not seen[-1][2]:
        seen.append(summary(stream.receive()))
    short, long = ([each[1:] for each in seen if each[0] == name] for name in ("short", "long"))
    assert short == [(" t11", False), (" t12", False), (" t13", True)]
    assert long == [(f" t{101 + n}", False) for n in range(len(long))]
    assert summary(stream.receive())[0] == "long"


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"max_token": 1}, "no input 'max_token'"),
        ({"outputs": ["text"]}, "no output 'text'"),
        ({"model": "other"}, "Unknown model 'other'"),
        ({"max_tokens": 1.0}, "must be INT32, not 'FP32'"),
        ({"max_tokens": np.array([1], np.int32)}, "shape [1, 1], not [1]"),
        ({"text_input": ["a", "b"]}, "shape [1, 1], not [1, 2]"),
        ({"text_input": b"\xff"}, "not UTF-8"),
        ({"text_input": ""}, "empty"),
        ({"max_tokens": 64_000}, "64001 tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"beam_width": 2, "presence_penalty": 0.5}, "support beam_width, presence_penalty"),
    ],
)
def test_an_error_leaves_the_stream_open(stream, request_, message):
    stream.send(**request_)
    assert message in stream.receive().message()
    stream.send("next")
    assert summary(stream.receive()) == ("next", "t10 t11 t12", True)


TEXT = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1]}
MAX_TOKENS = {"name": "max_tokens", "datatype": "INT32", "shape": [1, 1]}


def test_typed_contents(sim):
    inputs = [
        TEXT | {"contents": {"bytes_contents": [b"t10"]}},
        MAX_TOKENS | {"contents": {"int_contents": [1]}},
    ]
    (message,) = exchange(sim, service_pb2.ModelInferRequest(model_name="ensemble", inputs=inputs))
    assert summary(triton.InferResult(message.infer_response)) == ("", "t10 t11", True)


@pytest.mark.parametrize(
    ("inputs", "raw", "error"),
    [
        ([TEXT], [b"\1\0\0\0a"], "max_tokens"),
        ([TEXT], [], "do not match its shape"),
        ([TEXT], [b"t10 with no length"], "do not match its shape"),
        ([MAX_TOKENS], [b"\1\0"], "do not match its shape"),
        ([TEXT, TEXT], [b"\1\0\0\0a"] * 2, "twice"),
        ([TEXT, MAX_TOKENS], [b"\1\0\0\0a"], "2 inputs and 1 raw_input_contents"),
    ],
)
def test_an_error_is_final_and_carries_its_requests_id(sim, inputs, raw, error):
    request = service_pb2.ModelInferRequest(
        model_name="ensemble", id="7", inputs=inputs, raw_input_contents=raw
    )
    (message,) = exchange(sim, request)
    assert error in message.error_message
    response = message.infer_response
    assert (response.id, response.parameters["triton_final_response"].bool_param) == ("7", True)


@pytest.mark.parametrize("streamed", [True, False])
def test_cancelling_frees_every_request_on_the_stream(sim, streamed):
    wait_until(lambda: sim.metric("active_requests") == 0)
    with open_stream(sim) as stream:
        for name in "ab":
            stream.send(name, max_tokens=LONG, stream=streamed)
        wait_until(lambda: sim.metric("generation_requests") == 2)
    wait_until(lambda: sim.metric("kv_blocks_used") == 0)


def test_it_listens_on_loopback_alone(sim):
    sockets = psutil.Process(sim.process.pid).net_connections()
    hosts = [each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN]
    assert hosts == ["127.0.0.1"] * 2


def test_a_port_in_use_is_named(sim):
    port = urlsplit(sim.grpc_url).port
    done = diagnose("serve", "--device", "sim", "--port", 0, "--grpc-port", port)
    message = f"Cannot listen on 127.0.0.1:{port}: Address already in use. Choose another --grpc-port."
    assert (done.returncode, done.stderr) == (2, f"error: {message}\n")


@pytest.mark.parametrize("missing", ["grpc", "tritonclient"])
def test_a_missing_extra_gives_its_install_command(missing):
    program = f"import sys; sys.modules[{missing!r}] = None; from batchscope.cli.main import main; main()"
    flags = ["serve", "--device", "sim", "--port", "0", "--grpc-port", "0"]
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True, timeout=60)
    assert (done.returncode, install_command("triton") in done.stderr) == (2, True)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_stopping_the_server_gives_open_requests_an_error(sent, status):
    with serve("--device", "sim", "--grpc-port", 0) as server, open_stream(server) as stream:
        stream.send(max_tokens=LONG)
        wait_until(lambda: server.metric("active_requests") == 1)
        server.process.send_signal(sent)
        assert "shutting down" in stream.receive().message()
        assert server.process.wait(30) == status
        assert "Traceback" not in server.process.stderr.read()


def test_a_spawned_server_serves_grpc_when_asked(tmp_path):
    with spawn_server(EngineSettings(device=Device.SIM), tmp_path / "steps.jsonl", grpc=True) as addresses:
        assert addresses.grpc_url.startswith("grpc://127.0.0.1:")
        with connect(addresses) as client:
            assert client.is_server_ready()
