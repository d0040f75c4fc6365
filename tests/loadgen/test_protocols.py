import pytest

from batchscope.errors import InputError
from batchscope.loadgen.prompts import WORDS, Prompts
from batchscope.loadgen.protocols.base import error_text
from batchscope.loadgen.protocols.openai import OpenAiWire
from batchscope.loadgen.protocols.triton import TritonWire
from batchscope.loadgen.target import split_url

CHAT = OpenAiWire("m", chat=True)
STREAM = [
    b'data: {"choices":[{"delta":{"role":"assistant","content":null}}]}\n\n',
    b": keep-alive\r\n\r\n"
    b'data:{"choices":[{"delta":{"reasoning":"Hm"}}],"usage":{"completion_tokens":1}}\r\n\r\n',
    'data: {"choices":[{"delta":{"content":"é"},"finish_reason":"length"}]} \n\n'.encode(),
    b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":3}}\n\ndata: [DONE]\n\n',
]


def test_only_chunks_with_text_are_timed_and_usage_gives_the_counts():
    reply = CHAT.decode(list(enumerate(STREAM)))
    assert (reply.chunk_times_s, reply.input_tokens, reply.output_tokens, reply.error) == ([1, 2], 9, 3, None)


def test_an_event_split_across_reads_is_timed_when_it_is_complete():
    reads = [(index, bytes([byte])) for index, event in enumerate(STREAM) for byte in event]
    assert CHAT.decode(reads) == CHAT.decode(list(enumerate(STREAM)))


@pytest.mark.parametrize(
    ("wire", "data", "error"),
    [
        (CHAT, STREAM[1] + b"data: [DONE]\n\n", "the stream ended without a finish_reason"),
        (CHAT, b'data: {"error":{"message":"queue is full"}}\n\n', "queue is full"),
        (CHAT, b'data: {"choices":[{"finish_reason":"abort"}]}\n\n', "the server aborted the request"),
        (CHAT, b"data: {oops\n\n", "malformed event: {oops"),
        (TritonWire("m"), b'data: {"text_output":"a"}\n\ndata: {"error":"lost"}\n\n', "lost"),
        (TritonWire("m"), b"", "the stream held no event"),
    ],
)
def test_a_200_can_still_fail(wire, data, error):
    assert wire.decode([(0, data)]).error == error


def test_an_old_triton_gives_no_counts():
    reply = TritonWire("m").decode(
        [(1, b'data: {"text_output":""}\n\n'), (2, b'data: {"text_output":"a"}\n\n')]
    )
    assert (reply.chunk_times_s, reply.output_tokens) == ([1, 2], None)


@pytest.mark.parametrize(
    "body", [b'{"error":{"message":"no"}}', b'{"object":"error","message":"no"}', b'{"error":"no"}', b" no\n"]
)
def test_each_servers_error_body(body):
    assert error_text(body) == "no"


@pytest.mark.parametrize("vocab_size", [None, 512, 128_256])
def test_prompts_are_exact_distinct_from_their_start_and_seeded(vocab_size):
    def draw(seed):
        prompts = Prompts(9, seed, vocab_size)
        return [tuple(p.split() if isinstance(p := prompts.next(), str) else p) for _ in range(5000)]

    prompts = draw(1)
    assert {len(prompt) for prompt in prompts} == {9}
    assert len({prompt[:3] for prompt in prompts}) == 5000
    assert prompts == draw(1)
    assert not set(prompts) & set(draw(2))


def test_each_word_is_one_token(smol):
    from batchscope.engine.text.tokenizer import CheckpointTokenizer

    encode = CheckpointTokenizer(smol.folder).encode
    assert len(set(WORDS)) == len(WORDS)
    assert [word for word in WORDS if len(encode(f"{word} {word}")) != 2] == []


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("localhost:8000", ("http://localhost:8000", None, None)),
        ("https://localhost/llm/v1/", ("https://localhost/llm", None, None)),
        ("http://localhost/v1/chat/completions", ("http://localhost", "openai-chat", None)),
        ("http://localhost/v2/models/bls/generate_stream", ("http://localhost", "triton-generate", "bls")),
    ],
)
def test_a_url_may_name_the_endpoint(url, expected):
    assert split_url(url) == expected


@pytest.mark.parametrize(
    "url", ["ftp://localhost", "http://", "http://localhost:port", "http://me:secret@localhost"]
)
def test_a_bad_url_is_refused_without_repeating_it(url):
    with pytest.raises(InputError, match="--url") as error:
        split_url(url)
    assert "secret" not in str(error.value)
