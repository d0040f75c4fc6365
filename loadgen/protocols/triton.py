"""Triton's generate and generate_stream, for the TensorRT-LLM backend's text models."""

from typing import Any
from urllib.parse import quote

from batchscope.loadgen.protocols.base import LARGEST_COUNT, Event, Job, JsonProtocol, Reply, Tokens
from batchscope.records.load import Failure


class Output(Event, gc=False):
    text_output: str | list[str] | None = None
    num_input_tokens: Tokens | None = None
    num_output_tokens: Tokens | None = None


def inputs(job: Job, *, stream: bool) -> dict[str, Any]:
    """Under every version's names: a model has only some of them."""
    return {
        "text_input": job.prompt,
        "max_tokens": job.max_tokens,
        "stream": stream,
        "end_id": -1,
        "exclude_input_in_output": True,
        "return_num_input_tokens": True,
        "return_num_output_tokens": True,
    }


def read_output(output: Output, time_s: float, reply: Reply) -> None:
    if (text := output.text_output) is None:
        return
    reply.finished = True  # Triton gives no finish reason
    reply.add_chunk(time_s, "".join(text))  # an event is a step, even when its text is empty
    reply.input_tokens = output.num_input_tokens or reply.input_tokens
    if output.num_output_tokens is not None:
        reply.output_tokens = (reply.output_tokens or 0) + output.num_output_tokens
    # The counts add up, and gRPC's are not checked as they are decoded.
    if (most := max(reply.input_tokens or 0, reply.output_tokens or 0)) > LARGEST_COUNT:
        reply.failure, reply.error = Failure.STREAM_ERROR, f"malformed event: it counts {most:,} tokens"
        reply.input_tokens = reply.output_tokens = None


class TritonProtocol(JsonProtocol[Output]):
    def __init__(self, model: str, *, stream: bool, extra_body: dict[str, Any]) -> None:
        super().__init__(Output, stream=stream, extra_body=extra_body)
        self.path = f"/v2/models/{quote(model, safe='')}/generate{'_stream' * stream}"

    def _fields(self, job: Job) -> dict[str, Any]:
        # Over HTTP, Triton ignores scalar inputs that a model lacks.
        return inputs(job, stream=self._stream)

    def _read(self, event: Output, time_s: float, reply: Reply) -> None:
        read_output(event, time_s, reply)
