"""`diagnose serve`, through OpenAI's own client."""

import openai
import pytest

from tests.support.processes import serve

# The client marks its completions call as deprecated. Load tools still use that route.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL = "llama-3.1-8b"
MESSAGES = [{"role": "user", "content": "a b t10"}]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def client():
    """The simulator counts up: after token 10 come " t11", " t12", ..."""
    with (
        serve("--device", "sim", "--max-kv-tokens", 1024) as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as client,
    ):
        yield client


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_the_models_list(client):
    (model,) = client.models.list()
    assert type(model).model_validate(model.to_dict()).id == MODEL


def test_a_completion(client):
    reply = client.completions.create(model=MODEL, prompt="a b t10", max_tokens=2)
    type(reply).model_validate(reply.to_dict())  # the client itself does not check the schema
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" t11 t12", "length")
    assert counts(reply.usage) == (3, 2, 5)


def test_a_streamed_completion(client):
    *chunks, last = client.completions.create(model=MODEL, prompt="a b t10", max_tokens=2, **WITH_USAGE)
    assert [(c.choices[0].text, c.choices[0].finish_reason) for c in chunks] == [
        (" t11", None),
        (" t12", "length"),
    ]
    assert (last.choices, counts(last.usage)) == ([], (3, 2, 5))


def test_a_chat(client):
    reply = client.chat.completions.create(model=MODEL, messages=MESSAGES, max_completion_tokens=2)
    type(reply).model_validate(reply.to_dict())
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", " t11 t12")
    assert counts(reply.usage) == (3, 2, 5)


def test_a_streamed_chat(client):
    *chunks, last = client.chat.completions.create(model=MODEL, messages=MESSAGES, max_tokens=2, **WITH_USAGE)
    for chunk in (*chunks, last):
        type(chunk).model_validate(chunk.to_dict())
    assert [chunk.choices[0].delta.content for chunk in chunks] == [" t11", " t12"]
    assert (last.choices, counts(last.usage)) == ([], (3, 2, 5))


def test_the_stream_helper_builds_a_message_that_can_be_sent_back(client):
    with client.chat.completions.stream(model=MODEL, messages=MESSAGES, stop=" t13") as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", " t11 t12")
    reply = client.chat.completions.create(model=MODEL, messages=[*MESSAGES, message], max_tokens=1)
    assert reply.choices[0].message.content == " t13"


@pytest.mark.parametrize("stream", [True, False])
def test_a_refusal_is_a_bad_request_error(client, stream):
    with pytest.raises(openai.BadRequestError, match="KV pool holds 1024") as raised:
        client.chat.completions.create(model=MODEL, messages=MESSAGES, max_tokens=2000, stream=stream)
    assert raised.value.type == "invalid_request_error"
