"""OpenAI-style completions and chat."""

from typing import Any

import msgspec

from batchscope.loadgen.protocols.base import LARGEST_COUNT, Event, Job, JsonProtocol, Reply, Tokens
from batchscope.records.load import Failure


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: Any = None
    reasoning_tokens: Any = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    reasoning_tokens: Any = None  # SGLang's


class _Timings(msgspec.Struct, gc=False):
    cache_n: Any = None  # llama.cpp's count of cached tokens


class _Chunk(Event, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    # Until late 2024, llama.cpp answered in its own format.
    content: str | None = None
    stop: bool = False
    tokens_evaluated: Tokens | None = None
    tokens_predicted: Tokens | None = None


class OpenAiProtocol(JsonProtocol[_Chunk]):
    def __init__(self, model: str, *, chat: bool, stream: bool, extra_body: dict[str, Any]) -> None:
        super().__init__(_Chunk, stream=stream, extra_body=extra_body)
        self.path = "/v1/chat/completions" if chat else "/v1/completions"
        self._model, self._chat = model, chat

    def _fields(self, job: Job) -> dict[str, Any]:
        fields: dict[str, Any] = {"model": self._model, "max_tokens": job.max_tokens, "stream": self._stream}
        fields |= {"temperature": 0, "ignore_eos": True}
        if self._stream:
            fields["stream_options"] = {"include_usage": True}
        if self._chat:
            return fields | (job.chat or {"messages": [{"role": "user", "content": job.prompt}]})
        return fields | {"prompt": job.prompt}

    def _read(self, event: _Chunk, time_s: float, reply: Reply) -> None:
        if event.usage:
            _count(event.usage, reply)
        if event.timings and (cached := _credible(event.timings.cache_n)) is not None:
            reply.cached_tokens = cached
        if not event.choices:
            if event.content:
                reply.add_chunk(time_s, event.content)
            if event.stop:
                reply.finished = True
                reply.input_tokens, reply.output_tokens = event.tokens_evaluated, event.tokens_predicted
            return
        choice = event.choices[0]
        text, calls_tool, reasons = choice.text, False, False
        if part := choice.delta or choice.message:
            reasoning, calls_tool = part.reasoning_content or part.reasoning, bool(part.tool_calls)
            if reasoning and part.content:
                reply.reasoning_chunks += reply.reasoning_chunks == len(reply.texts)
                reply.add_chunk(time_s, reasoning)
            reasons = bool(reasoning) and not (part.content or calls_tool)
            text = part.content or (reasoning if reasoning is not None and not calls_tool else part.content)
        # Once text has come, an empty text is a token that prints as nothing, as those past EOS do.
        is_blank_token = (
            text == "" and reply.chunk_times_s and not choice.finish_reason and event.usage is None
        )
        if text or calls_tool or is_blank_token:
            is_before_the_answer = reply.reasoning_chunks == len(reply.texts)
            reply.reasoning_chunks += is_before_the_answer and not calls_tool and (reasons or not text)
            reply.add_chunk(time_s, text or "")
        if choice.finish_reason:
            reply.finished = True
            if choice.finish_reason in ("abort", "error"):
                reply.failure, reply.error = Failure.STREAM_ERROR, "the server aborted the request"


def _count(usage: _Usage, reply: Reply) -> None:
    """It is cumulative where it is continuous, so the last one counts."""
    reply.input_tokens, reply.output_tokens = usage.prompt_tokens, usage.completion_tokens
    if (details := usage.prompt_tokens_details) and (cached := _credible(details.cached_tokens)) is not None:
        reply.cached_tokens = cached
    details = usage.completion_tokens_details
    reply.reasoning_tokens = _credible((details and details.reasoning_tokens) or usage.reasoning_tokens) or 0


def _credible(count: object) -> int | None:
    """A detail that makes no sense does not fail its reply."""
    return count if isinstance(count, int) and 0 <= count <= LARGEST_COUNT else None
