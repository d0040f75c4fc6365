"""Triton's generate routes, as its TensorRT-LLM `ensemble` model answers them."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web

from batchscope.engine.limits import RequestRefused
from batchscope.engine.server.http import event, json_response, read_body, service_of, stream_events
from batchscope.engine.server.service import (
    Job,
    MaxTokens,
    StopStrings,
    Temperature,
    TopK,
    TopP,
    make_sampling,
)

routes = web.RouteTableDef()

_MODEL = "/v2/models/ensemble"


class _Inputs(msgspec.Struct, kw_only=True):
    text_input: str
    max_tokens: MaxTokens
    stream: bool = False
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    seed: int | None = None
    random_seed: int | None = None  # its name up to TensorRT-LLM 0.19
    end_id: int | None = None  # -1 ignores EOS
    stop_words: StopStrings = ""
    bad_words: str | list[str] = ""
    beam_width: int = 1
    exclude_input_in_output: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False


def error_body(message: str, status: int) -> dict[str, object]:
    return {"error": message}


@routes.get(_MODEL)
async def metadata(request: web.Request) -> web.Response:
    marks = service_of(request).marks
    inputs = [{"name": name} for name in _Inputs.__struct_fields__]
    return json_response({"name": "ensemble", "versions": ["1"], "inputs": inputs, **marks})


@routes.post(_MODEL + "/{verb:generate|generate_stream}")
@routes.post(_MODEL + "/versions/1/{verb:generate|generate_stream}")
async def generate(request: web.Request) -> web.StreamResponse:
    service = service_of(request)
    inputs = _parse(await read_body(request, dict[str, Any]))
    as_events = request.match_info["verb"] == "generate_stream"
    if inputs.stream and not as_events:
        raise RequestRefused("generate gives one response. Use generate_stream with stream.")
    # TensorRT-LLM is greedy until top_k or top_p is set, and reads 0 as unset.
    samples = bool(inputs.top_p) or (inputs.top_k or 0) > 0
    temperature = (1.0 if inputs.temperature is None else inputs.temperature) if samples else 0.0
    seed = inputs.random_seed if inputs.seed is None else inputs.seed
    end_ids = service.eos_token_ids if inputs.end_id is None else {inputs.end_id}
    job = Job(
        prompt=await service.tokenize(inputs.text_input),
        max_tokens=inputs.max_tokens,
        sampling=make_sampling(temperature, inputs.top_p or None, inputs.top_k, seed),
        stop_token_ids=frozenset(token for token in end_ids if 0 <= token < service.info.vocab_size),
        stop_strings=[inputs.stop_words] if isinstance(inputs.stop_words, str) else inputs.stop_words,
        continues_prompt=True,
    )

    def response(text: str, num_tokens: int) -> dict[str, object]:
        body = {"model_name": "ensemble", "model_version": "1", "text_output": text, **service.marks}
        if inputs.return_num_input_tokens:
            body["num_input_tokens"] = len(job.prompt)
        if inputs.return_num_output_tokens:
            body["num_output_tokens"] = num_tokens
        return body

    with service.generate(job) as generation:

        async def whole_response() -> dict[str, object]:
            prefix = "" if inputs.exclude_input_in_output else inputs.text_input
            return response(prefix + await generation.whole_text(), generation.num_tokens)

        async def events() -> AsyncIterator[bytes]:
            if inputs.stream:
                async for text in generation:  # empty ones too: clients count events as tokens
                    yield event(response(text, 1))
            else:
                yield event(await whole_response())

        if as_events:
            return await stream_events(request, events(), error_body)
        return json_response(await whole_response())


def _parse(body: dict[str, Any]) -> _Inputs:
    """Triton takes inputs at the top level or under "parameters"."""
    parameters = body.get("parameters")
    try:
        inputs = msgspec.convert(parameters | body if isinstance(parameters, dict) else body, _Inputs)
    except msgspec.ValidationError as error:
        raise RequestRefused(f"Bad request body: {error}") from error
    if inputs.beam_width != 1 or any(inputs.bad_words):
        raise RequestRefused("This engine does not support beam_width or bad_words.")
    return inputs
