import pytest
from aiohttp import web

from batchscope.errors import InputError, ServerError
from batchscope.loadgen.target import discover, split_url
from batchscope.records.settings import LoadSettings
from tests.support.servers import answering, serving


def found(replies, path=""):
    routes = [web.get(route, answering(*reply)) for route, reply in replies.items()]
    with serving(*routes) as url:
        target = discover(url + path, LoadSettings())
    return target.protocol, target.model, target.server


def models(owner):
    return {"/v1/models": (200, b'{"data":[{"id":"llama","owned_by":"%b"}]}' % owner.encode())}


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (models("someone"), ("openai-completions", "llama", None)),
        (models("vllm"), ("openai-completions", "llama", "vllm")),
        (models("llamacpp"), ("openai-completions", "llama", "llamacpp")),
        (
            models("org") | {"/info": (200, b'{"model_id":"org/m","max_concurrent_requests":128}')},
            ("tgi", "org/m", "tgi"),
        ),
        ({"/v2/health/ready": (200, b"")}, ("triton-generate", "ensemble", "trtllm-triton")),
        (
            {"/v2/health/ready": (200, b""), "/v2/models/tensorrt_llm_bls": (200, b"{}")},
            ("triton-generate", "tensorrt_llm_bls", "trtllm-triton"),
        ),
    ],
)
def test_the_protocol_model_and_server_are_detected(replies, expected):
    assert found(replies) == expected


@pytest.mark.parametrize(
    ("replies", "error", "words"),
    [
        ({}, InputError, "Give --protocol"),
        ({"/v1/models": (200, b'{"data":7}')}, InputError, "Give --protocol"),
        ({"/v1/models": (401,)}, InputError, "--api-key-env NAME"),
        ({"/v1/models": (502,)}, ServerError, "answered 502"),
    ],
)
def test_a_server_that_cannot_be_used_is_explained(replies, error, words):
    with pytest.raises(error, match=words):
        found(replies)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("localhost:8000", ("http://localhost:8000", None, None)),
        ("https://localhost/llm/v1/", ("https://localhost/llm", None, None)),
        ("http://localhost/v1/chat/completions", ("http://localhost", "openai-chat", None)),
        ("http://localhost/v2/models/bls/generate_stream", ("http://localhost", "triton-generate", "bls")),
        ("http://localhost/generate_stream", ("http://localhost", "tgi", None)),
        ("grpc://localhost:8001/bls", ("grpc://localhost:8001", "triton-grpc", "bls")),
    ],
)
def test_a_url_may_name_the_endpoint(url, expected):
    assert split_url(url) == expected


@pytest.mark.parametrize(
    "url",
    [
        "ftp://localhost",
        "http://",
        "http://localhost:port",
        "http://local host",
        "http://me:secret@localhost",
    ],
)
def test_a_bad_url_is_refused_without_repeating_it(url):
    with pytest.raises(InputError, match="--url") as error:
        split_url(url)
    assert "secret" not in str(error.value)
