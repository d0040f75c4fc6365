"""OpenAI's completions and chat routes, with the extensions that load tools rely on."""

import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.server import fields
from batchscope.engine.server.http import (
    event,
    json_response,
    read_body,
    send_reply,
    service_of,
    stream_events,
)
from batchscope.engine.server.service import (
    Generation,
    Job,
    MaxTokens,
    Service,
    StopStrings,
    Temperature,
    TopK,
    TopP,
    make_sampling,
)
from batchscope.engine.text.chat import Chat, Message

routes = web.RouteTableDef()

_COMPLETION_MAX_TOKENS = 16
# Other servers default to the rest of the window. A no-evict policy would reserve all of that.
_CHAT_MAX_TOKENS = 1024
_MOST_STOP_TOKENS = 1024


class _UnknownModel(RequestRefused):
    status = 404


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Options(Struct, kw_only=True):
    model: str | None = None
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    min_tokens: int | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    seed: int | None = None
    stop: StopStrings | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=_MOST_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool = True
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class _Completion(_Options, kw_only=True):
    prompt: str | list[int | str | list[int]]


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(Struct):
    function: _Function
    id: str = ""

    def for_template(self) -> dict[str, Any]:
        """Templates expect the arguments as an object."""
        arguments = self.function.arguments
        if isinstance(arguments, str):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(arguments or "{}", type=dict[str, Any])
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class _Message(Struct):
    role: str
    content: str | list[_TextPart] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Message:
        calls = [call.for_template() for call in self.tool_calls or ()]
        more = {"name": self.name, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {"role": self.role, "content": self.text} | {key: x for key, x in more.items() if x}

    @property
    def text(self) -> str:
        return (
            "\n".join(p.text for p in self.content) if isinstance(self.content, list) else self.content or ""
        )


class _Chat(_Options, kw_only=True):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


_Body = TypeVar("_Body", _Completion, _Chat)


def error_body(message: str, status: int) -> dict[str, object]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    service = service_of(request)
    info = service.info
    model = {"id": info.model, "object": "model", "created": 0, "owned_by": "batchscope"}
    details = {"max_model_len": info.max_seq_len, "batchscope_engine": info}
    return json_response({"object": "list", "data": [model | details], **service.marks})


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    service = service_of(request)
    async with read_body(request, dict[str, Any]) as values:
        body = _parse(values, _Completion, service)
        prompt: Any = body.prompt
        if isinstance(prompt, list) and not all(isinstance(token, int) for token in prompt):
            if len(prompt) > 1:
                raise RequestRefused(f"Send one prompt a request, not {len(prompt)}.")
            prompt = prompt[0]
        token_ids = await service.tokenize(prompt) if isinstance(prompt, str) else prompt
        return await _answer(request, service, body, token_ids, _COMPLETION_MAX_TOKENS)


@routes.post("/v1/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    service = service_of(request)
    async with read_body(request, dict[str, Any]) as values:
        body = _parse(values, _Chat, service)
        if not body.messages:
            raise RequestRefused("messages is empty.")
        messages = [fields.parse(message, _Message).for_template() for message in body.messages]
        token_ids = await service.tokenize(Chat(messages, body.tools or []))
        return await _answer(request, service, body, token_ids, _CHAT_MAX_TOKENS)


def _parse(values: dict[str, Any], kind: type[_Body], service: Service) -> _Body:
    body = fields.parse(values, kind)
    if body.model and body.model != service.info.model:
        raise _UnknownModel(f"The model {body.model[:200]!r} is not served here: {service.info.model} is.")
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    if not all(0 <= token < service.info.vocab_size for token in body.stop_token_ids or ()):
        raise RequestRefused(f"stop_token_ids has an id outside the vocabulary of {service.info.vocab_size}.")
    return body


async def _answer(
    request: web.Request, service: Service, body: _Options, prompt: list[int], default_max_tokens: int
) -> web.StreamResponse:
    chat = isinstance(body, _Chat)
    room = service.limits.longest_request_tokens - len(prompt)
    end_ids = () if body.ignore_eos else service.eos_token_ids
    job = Job(
        prompt=prompt,
        max_tokens=max(1, min(default_max_tokens, room)) if body.max_tokens is None else body.max_tokens,
        min_tokens=body.min_tokens or 0,
        sampling=make_sampling(
            1.0 if body.temperature is None else body.temperature, body.top_p, body.top_k, body.seed
        ),
        stop_token_ids=frozenset(body.stop_token_ids or ()).union(end_ids),
        stop_strings=[body.stop] if isinstance(body.stop, str) else body.stop or [],
        continues_prompt=not chat,
        skip_special_tokens=body.skip_special_tokens,
    )
    chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
    envelope = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": chat_object if chat else "text_completion",
        "created": int(time.time()),
        "model": service.info.model,
        **service.marks,
    }
    async with service.generate(job) as generation:
        if body.stream:
            return await stream_events(request, _events(generation, job, body, envelope), error_body)
        text = await generation.whole_text()
    content = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
    return await send_reply(request, envelope | _choices(content, generation) | _usage(job, generation))


async def _events(
    generation: Generation, job: Job, body: _Options, envelope: dict[str, object]
) -> AsyncIterator[bytes]:
    chat, role = isinstance(body, _Chat), {"role": "assistant"}
    options = body.stream_options or _StreamOptions()
    async for text in generation:
        if text or generation.finish_reason:
            content = {"delta": {**role, "content": text}} if chat else {"text": text}
            role = {}
            usage = _usage(job, generation) if options.continuous_usage_stats else {}
            yield event(envelope | _choices(content, generation) | usage)
    if options.include_usage:
        yield event(envelope | {"choices": []} | _usage(job, generation))
    yield b"data: [DONE]\n\n"


def _choices(content: dict[str, Any], generation: Generation) -> dict[str, object]:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": generation.finish_reason}]}


def _usage(job: Job, generation: Generation) -> dict[str, object]:
    prompt, completion, cached = len(job.prompt), generation.num_tokens, generation.cached_tokens
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return {
        "usage": counts | ({} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}})
    }
