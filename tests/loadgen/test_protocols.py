import json

import pytest

from batchscope.loadgen.protocols.base import Job, error_text
from batchscope.loadgen.protocols.openai import OpenAiProtocol
from batchscope.loadgen.protocols.tgi import TgiProtocol
from batchscope.loadgen.protocols.triton import TritonProtocol

STREAMED, WHOLE = {"stream": True, "extra_body": {}}, {"stream": False, "extra_body": {}}
CHAT, TRITON, TGI = (
    OpenAiProtocol("m", chat=True, **STREAMED),
    TritonProtocol("m", **STREAMED),
    TgiProtocol(**STREAMED),
)
STREAM = [
    b'data: {"choices":[{"delta":{"role":"assistant","content":null}}]}\n\n',
    b": keep-alive\r\n\r\n"
    b'data:{"choices":[{"delta":{"reasoning":"Hm"}}],"usage":{"completion_tokens":1}}\r\n\r\n',
    'data: {"choices":[{"delta":{"content":"é"},"finish_reason":"length"}]} \n\n'.encode(),
    b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":3}}\n\ndata: [DONE]\n\n',
]
TGI_TOKEN = b'data:{"index":1,"token":{"id":3,"text":" a"},"generated_text":null,"details":null}\n\n'
TGI_LAST = b'data:{"token":{"text":"."},"generated_text":" a.",'
TGI_LAST += b'"details":{"generated_tokens":2,"input_length":9}}\n\n'


@pytest.mark.parametrize(
    ("protocol", "reads", "expected"),
    [
        (CHAT, STREAM, ([1, 2], 9, 3)),
        (
            CHAT,
            [*STREAM[:2], b'data: {"choices":[{"delta":{"content":""}}]}\n\n', *STREAM[2:]],
            ([1, 2, 3], 9, 3),
        ),
        (TGI, [TGI_TOKEN, TGI_LAST], ([0, 1], 9, 2)),
        (TRITON, [b'data: {"text_output":""}\n\n', b'data: {"text_output":"a"}'], ([0, 1], None, None)),
        (
            TRITON,
            [b'data: {"text_output":"a","num_input_tokens":9,"num_output_tokens":2}\n\n'] * 2,
            ([0, 1], 9, 4),
        ),
        (  # llama.cpp in 2024
            OpenAiProtocol("m", chat=False, **STREAMED),
            [
                b'data: {"content":"a","stop":false}\n\n',
                b'data: {"stop":true,"tokens_evaluated":9,"tokens_predicted":1}\n\n',
            ],
            ([0], 9, 1),
        ),
        (
            OpenAiProtocol("m", chat=True, **WHOLE),
            [
                b'{"choices":[{"message":{"content":"a"},"finish_reason":"stop"}],\n',
                b'"usage":{"completion_tokens":5}}',
            ],
            ([1], None, 5),
        ),
        (TgiProtocol(**WHOLE), [b'{"generated_text":"a","details":{"generated_tokens":5}}'], ([0], None, 5)),
        (TritonProtocol("m", **WHOLE), [b'{"text_output":"a"}'], ([0], None, None)),
    ],
)
def test_chunks_with_text_are_timed_when_they_are_whole_and_the_server_gives_the_counts(
    protocol, reads, expected
):
    reply = protocol.decode(list(enumerate(reads)))
    assert (reply.chunk_times_s, reply.input_tokens, reply.output_tokens, reply.error) == (*expected, None)
    assert (
        protocol.decode([(index, bytes([byte])) for index, data in enumerate(reads) for byte in data])
        == reply
    )


@pytest.mark.parametrize(
    ("protocol", "data", "failure", "error"),
    [
        (CHAT, STREAM[1] + b"data: [DONE]\n\n", "cut_stream", "before its last token"),
        (CHAT, b'data: {"error":{"message":"queue is full"}}\n\n', "stream_error", "queue is full"),
        (CHAT, b'error: {"code":500,"message":"no room"}\n\n', "stream_error", "no room"),
        (CHAT, b'data: {"choices":[{"finish_reason":"abort"}]}\n\n', "stream_error", "aborted"),
        (CHAT, b"data: {oops\n\n", "stream_error", "malformed event: {oops"),
        (TRITON, b'data: {"text_output":"a"}\n\ndata: {"error":"lost"}\n\n', "stream_error", "lost"),
        (TRITON, b"", "cut_stream", "before its last token"),
        (
            TritonProtocol("m", **WHOLE),
            b'{"error":"generate expects 1"}',
            "stream_error",
            "generate expects 1",
        ),
        (
            TGI,
            b'data:{"error":"Model is overloaded","error_type":"overloaded"}\n\n',
            "stream_error",
            "overloaded",
        ),
        (TGI, TGI_TOKEN, "cut_stream", "before its last token"),
    ],
)
def test_a_200_can_still_fail(protocol, data, failure, error):
    reply = protocol.decode([(0, data)])
    assert (reply.failure, error in reply.error) == (failure, True)


def test_a_request_that_is_not_streamed_has_no_stream_options():
    assert "stream_options" not in json.loads(OpenAiProtocol("m", chat=False, **WHOLE).body(Job("a", 5, 1)))


def test_extra_fields_add_to_nested_ones():
    protocol = TgiProtocol(stream=True, extra_body={"parameters": {"top_k": 3, "details": None}})
    assert json.loads(protocol.body(Job("a", 5, 1))) == {
        "inputs": "a",
        "parameters": {"max_new_tokens": 5, "top_k": 3},
    }


@pytest.mark.parametrize(
    "body", [b'{"error":{"message":"no"}}', b'{"object":"error","message":"no"}', b'{"error":"no"}', b" no\n"]
)
def test_each_servers_error_body(body):
    assert error_text(body) == "no"
