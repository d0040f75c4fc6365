"""gRPC servers that misbehave from a sweep's second level on."""

import contextlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from batchscope.engine.server import ensemble
from tests.support.processes import diagnose

LOAD = ["--concurrency", "1,2", "--requests", 2, "--warmup", 0, "--isl", 4, "--osl", 3, "--json"]


def output(**tensors):
    message = service_pb2.ModelStreamInferResponse()
    for name, (datatype, data) in tensors.items():
        message.infer_response.outputs.add(name=name, datatype=datatype, shape=[1])
        message.infer_response.raw_output_contents.append(data)
    return message


def text(data):
    return "BYTES", len(data).to_bytes(4, "little") + data


TOKEN = output(text_output=text(b" a"))


class Turning(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, then):
        self._calls, self._then = itertools.count(), then

    def ServerMetadata(self, request, context):
        return service_pb2.ServerMetadataResponse(name="triton")

    def ModelMetadata(self, request, context):
        return service_pb2.ModelMetadataResponse(**ensemble.metadata())

    def ModelStreamInfer(self, requests, context):
        yield from [TOKEN] * 3 if next(self._calls) < 2 else self._then(context)


@contextlib.contextmanager
def serving(then):
    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool)
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Turning(then), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def cut(context):
    yield TOKEN
    context.abort(grpc.StatusCode.INTERNAL, "the backend fell over")


FAULTS = {
    "endless events": (lambda _: itertools.repeat(TOKEN), "does not end"),
    "huge events": (lambda _: [output(text_output=text(b"a" * (1 << 20)))] * 20, "does not end"),
    "a number for text": (lambda _: [output(text_output=("INT32", b"\1\0\0\0"))], "malformed event"),
    "text for a number": (
        lambda _: [output(text_output=text(b"a"), num_output_tokens=text(b"1"))],
        "malformed event: num_output_tokens is BYTES",
    ),
    "cut": (cut, "gRPC INTERNAL: the backend fell over"),
}


@pytest.mark.parametrize(
    ("fault", "driver"), [*((fault, "asyncio") for fault in FAULTS), ("huge events", "locust")]
)
def test_the_sweep_ends_with_the_cause_and_the_first_level(tmp_path, fault, driver):
    then, words = FAULTS[fault]
    with serving(then) as url:
        done = diagnose("sweep", "--url", url, *LOAD, "--driver", driver, cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (3, False)
    printed = json.loads(done.stdout)
    assert [level["completed"] for level in printed["levels"]] == [2]
    assert words in printed["error"]


@pytest.mark.parametrize("flags", [["--protocol", "triton-grpc"], ["--driver", "locust", "--processes", 1]])
def test_a_hang_over_grpc_and_under_locust(tmp_path, flags):
    done = diagnose(
        "sweep", "--device", "sim", "--stall-after", 2, "--stall-timeout", 0.3, *LOAD, *flags, cwd=tmp_path
    )
    assert (done.returncode, "the server hangs" in done.stderr, "Traceback" in done.stderr) == (
        3,
        True,
        False,
    )
