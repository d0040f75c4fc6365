"""Triton's generate_stream, for the TensorRT-LLM backend's text models."""

from typing import Any
from urllib.parse import quote

import msgspec

from batchscope.loadgen.protocols.base import Prompt, Read, Reply, error_text
from batchscope.loadgen.protocols.sse import data_lines


class _Event(msgspec.Struct, gc=False):
    num_input_tokens: int | None = None
    num_output_tokens: int | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)


class TritonWire:
    def __init__(self, model: str) -> None:
        self.path = f"/v2/models/{quote(model, safe='')}/generate_stream"

    def body(self, prompt: Prompt, max_tokens: int) -> bytes:
        # Triton ignores scalar inputs that a model lacks, so the counts can be asked of any version.
        counts = {"return_num_input_tokens": True, "return_num_output_tokens": True}
        return msgspec.json.encode(
            {"text_input": prompt, "max_tokens": max_tokens, "stream": True, "end_id": -1, **counts}
        )

    def decode(self, reads: list[Read]) -> Reply:
        reply = Reply()
        for time_s, data in data_lines(reads):
            try:
                event = _EVENT.decode(data)
            except (msgspec.DecodeError, UnicodeDecodeError):
                return Reply(error=f"malformed event: {error_text(data)}")
            if event.error:
                return Reply(error=error_text(data))
            reply.chunk_times_s.append(time_s)  # an event is a step, even when its text is empty
            reply.input_tokens = event.num_input_tokens or reply.input_tokens
            if event.num_output_tokens is not None:
                reply.output_tokens = (reply.output_tokens or 0) + event.num_output_tokens
        return reply if reply.chunk_times_s else Reply(error="the stream held no event")
