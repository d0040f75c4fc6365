"""Triton's TensorRT-LLM `ensemble` model, whether HTTP or gRPC carries its tensors."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from batchscope.engine.server import fields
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

NAME, VERSION = "ensemble", "1"

INPUT_TYPES = {
    "text_input": "BYTES",
    "max_tokens": "INT32",
    "stream": "BOOL",
    "temperature": "FP32",
    "top_p": "FP32",
    "top_k": "INT32",
    "seed": "UINT64",
    "random_seed": "UINT64",
    "end_id": "INT32",
    "pad_id": "INT32",
    "min_tokens": "INT32",
    "min_length": "INT32",
    "stop_words": "BYTES",
    "bad_words": "BYTES",
    "beam_width": "INT32",
    "repetition_penalty": "FP32",
    "presence_penalty": "FP32",
    "frequency_penalty": "FP32",
    "exclude_input_in_output": "BOOL",
    "return_num_input_tokens": "BOOL",
    "return_num_output_tokens": "BOOL",
}
LIST_INPUTS = ("stop_words", "bad_words")
OUTPUT_TYPES = {"text_output": "BYTES", "num_input_tokens": "INT32", "num_output_tokens": "INT32"}

Outputs = dict[str, str | int]


class Inputs(msgspec.Struct, kw_only=True):
    text_input: str
    max_tokens: MaxTokens
    stream: bool = False
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    seed: int | None = None
    random_seed: int | None = None  # its name up to TensorRT-LLM 0.19
    end_id: int | None = None  # -1 ignores EOS
    pad_id: int | None = None  # nothing is padded
    stop_words: StopStrings = ""
    min_tokens: int | None = None
    min_length: int | None = None  # its name up to TensorRT-LLM 0.19
    exclude_input_in_output: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False


def metadata() -> dict[str, Any]:
    inputs = [
        {"name": name, "datatype": datatype, "shape": [-1, -1 if name in LIST_INPUTS else 1]}
        for name, datatype in INPUT_TYPES.items()
    ]
    outputs = [{"name": name, "datatype": datatype, "shape": [1]} for name, datatype in OUTPUT_TYPES.items()]
    return {"name": NAME, "versions": [VERSION], "platform": "ensemble", "inputs": inputs, "outputs": outputs}


def parse(values: dict[str, Any]) -> Inputs:
    return fields.parse(values, Inputs)


class Reply:
    """Iterating gives each response's outputs: one a token when streaming, else one in all."""

    def __init__(self, inputs: Inputs, job: Job, generation: Generation) -> None:
        self._inputs = inputs
        self._num_input_tokens = len(job.prompt)
        self._generation = generation

    @property
    def finished(self) -> bool:
        return self._generation.finish_reason is not None

    def __aiter__(self) -> "Reply":
        return self

    async def __anext__(self) -> Outputs:
        if self.finished:
            raise StopAsyncIteration
        inputs, generation = self._inputs, self._generation
        if inputs.stream:  # empty texts too: clients count responses as tokens
            text, num_tokens = await anext(generation), 1
        else:
            prefix = "" if inputs.exclude_input_in_output else inputs.text_input
            text, num_tokens = prefix + await generation.whole_text(), generation.num_tokens
        outputs: Outputs = {"text_output": text}
        if inputs.return_num_input_tokens:
            outputs["num_input_tokens"] = self._num_input_tokens
        if inputs.return_num_output_tokens:
            outputs["num_output_tokens"] = num_tokens
        return outputs


@contextlib.asynccontextmanager
async def infer(service: Service, inputs: Inputs) -> AsyncIterator[Reply]:
    # TensorRT-LLM is greedy until top_k or top_p is set, and reads 0 as unset.
    samples = bool(inputs.top_p) or (inputs.top_k or 0) > 0
    temperature = (1.0 if inputs.temperature is None else inputs.temperature) if samples else 0.0
    seed = inputs.random_seed if inputs.seed is None else inputs.seed
    end_ids = service.eos_token_ids if inputs.end_id is None else {inputs.end_id}
    min_tokens = inputs.min_tokens or inputs.min_length or 0
    job = Job(
        prompt=await service.tokenize(inputs.text_input),
        max_tokens=inputs.max_tokens,
        min_tokens=min_tokens if min_tokens > 1 else 0,  # 1 is TensorRT-LLM's default
        sampling=make_sampling(temperature, inputs.top_p or None, inputs.top_k, seed),
        stop_token_ids=frozenset(token for token in end_ids if 0 <= token < service.info.vocab_size),
        stop_strings=[inputs.stop_words] if isinstance(inputs.stop_words, str) else inputs.stop_words,
        continues_prompt=True,
    )
    async with service.generate(job) as generation:
        yield Reply(inputs, job, generation)
