"""Text Generation Inference's generate and generate_stream. It has no way to ignore EOS."""

from typing import Any

import msgspec

from batchscope.loadgen.protocols.base import Event, Job, JsonProtocol, Reply, Tokens


class _Token(msgspec.Struct, gc=False):
    text: str = ""


class _Details(msgspec.Struct, gc=False):
    generated_tokens: Tokens | None = None
    input_length: Tokens | None = None


class _Event(Event, gc=False):
    token: _Token | None = None
    generated_text: str | None = None
    details: _Details | None = None


class TgiProtocol(JsonProtocol[_Event]):
    def __init__(self, *, stream: bool, extra_body: dict[str, Any]) -> None:
        super().__init__(_Event, stream=stream, extra_body=extra_body)
        self.path = "/generate_stream" if stream else "/generate"

    def _fields(self, job: Job) -> dict[str, Any]:
        return {"inputs": job.prompt, "parameters": {"max_new_tokens": job.max_tokens, "details": True}}

    def _read(self, event: _Event, time_s: float, reply: Reply) -> None:
        if event.token or event.generated_text:
            reply.add_chunk(time_s, event.token.text if event.token else event.generated_text or "")
        reply.finished = event.generated_text is not None
        if event.details:
            reply.input_tokens = event.details.input_length
            reply.output_tokens = event.details.generated_tokens
