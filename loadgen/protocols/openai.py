"""OpenAI-style completions and chat."""

from typing import Any

import msgspec

from batchscope.loadgen.protocols.base import Prompt, Read, Reply, error_text
from batchscope.loadgen.protocols.sse import data_lines


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        delta = self.delta
        return bool(self.text or (delta and (delta.content or delta.reasoning_content or delta.reasoning)))


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class OpenAiWire:
    def __init__(self, model: str, *, chat: bool, extras: dict[str, object] | None = None) -> None:
        self.path = "/v1/chat/completions" if chat else "/v1/completions"
        self._chat = chat
        self._fixed = {
            "model": model,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **(extras or {}),
        }

    def body(self, prompt: Prompt, max_tokens: int) -> bytes:
        content = {"messages": [{"role": "user", "content": prompt}]} if self._chat else {"prompt": prompt}
        return msgspec.json.encode({**self._fixed, **content, "max_tokens": max_tokens})

    def decode(self, reads: list[Read]) -> Reply:
        reply, finish_reason = Reply(), None
        for time_s, data in data_lines(reads):
            if data in (b"[DONE]", b""):
                continue
            try:
                chunk = _CHUNK.decode(data)
            except (msgspec.DecodeError, UnicodeDecodeError):
                return Reply(error=f"malformed event: {error_text(data)}")
            if chunk.error:
                return Reply(error=error_text(data))
            if chunk.usage:  # cumulative where it is continuous, so the last one counts
                reply.input_tokens = chunk.usage.prompt_tokens
                reply.output_tokens = chunk.usage.completion_tokens
            if chunk.choices:
                finish_reason = chunk.choices[0].finish_reason or finish_reason
                if chunk.choices[0].has_text:
                    reply.chunk_times_s.append(time_s)
        if finish_reason is None:
            return Reply(error="the stream ended without a finish_reason")
        return Reply(error="the server aborted the request") if finish_reason == "abort" else reply
