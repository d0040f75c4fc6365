"""Text Generation Inference."""

from collections.abc import Iterator

from batchscope.analysis.formats.log_reader import VERSION
from batchscope.analysis.formats.metrics.scrape import SCRAPE, Metrics, Reading, request_stages
from batchscope.analysis.formats.options import Options, count, fraction, largest, when
from batchscope.analysis.servers.base import (
    IMAGE_TAG,
    Default,
    Job,
    ServerDefinition,
    is_before,
    version_by,
)
from batchscope.analysis.servers.knobs import VALUE, Knob, Values, lowered, raised, raised_fraction, removed
from batchscope.analysis.servers.tgi_log import TgiReader
from batchscope.records.server_log import Role, ServerKind, Stage
from batchscope.records.server_settings import ServerSettings

_OPTIONS = Options(
    [
        ("max_batch_size", "max_batch_size", count),
        ("max_batch_prefill_tokens", "max_num_tokens", count),
        ("max_batch_total_tokens", "kv_token_cap", count),
        ("max_total_tokens", "max_seq_len", count),
        ("max_input_tokens max_input_length", "max_input_len", count),
        ("cuda_memory_fraction", "kv_fraction", fraction),
        ("max_concurrent_requests", "frontend_limit", count),
        ("cuda_graphs", "max_graph_batch_size", largest),
        ("cuda_graphs", "cuda_graphs", when(("0", "[0]"), False)),
        ("speculate", "draft_tokens", count),
    ]
)


def _stages(reading: Reading) -> list[Stage]:
    values, lines = reading.values, reading.lines
    if not (values.get("request_s") and "validation_s" in values):
        return request_stages(reading)
    validation = Stage(
        name="validation",
        role=Role.FRONTEND,
        line=lines["validation_s"],
        knob="--validation-workers",
        queue_s=values["validation_s"],
    )
    whole = Stage(name="the request", role=Role.WHOLE, line=lines["request_s"], total_s=values["request_s"])
    return [*request_stages(reading, values["validation_s"]), validation, whole]


def _lengths(reading: Reading) -> dict[str, object]:
    return {
        name: round(reading.values.get(f"sum_{name}", 0) / requests) or None
        for name in ("prompt_tokens", "output_tokens", "generated_tokens")
        if (requests := reading.values.get(f"count_{name}"))
    }


_METRICS = Metrics(
    "tgi_",
    {
        "scheduled": "batch_current_size",
        "queued": "queue_size",
        "kv_claimed_tokens": "batch_current_max_tokens",
        "kv_tokens": "batch_max_total_tokens",
        "steps": "batch_inference_count",
        "refused": "request_failure/overloaded",
        "finished": "request_success",
        "sum_prompt_tokens": "request_input_length_sum",
        "count_prompt_tokens": "request_input_length_count",
        "sum_output_tokens": "request_max_new_tokens_sum",
        "count_output_tokens": "request_max_new_tokens_count",
        "sum_generated_tokens": "request_generated_tokens_sum",
        "count_generated_tokens": "request_generated_tokens_count",
        "queue_s": "request_queue_duration_sum",
        "validation_s": "request_validation_duration_sum",
        "request_s": "request_duration_sum",
        "requests": "request_duration_count",
        "itl_s": "request_mean_time_per_token_duration_sum",
        "itls": "request_mean_time_per_token_duration_count",
    },
    stated=_lengths,
    stages=_stages,
)


def _defaults(settings: ServerSettings) -> Iterator[Default]:
    yield "frontend_limit", 128, None
    if is_before(settings, 3):
        yield "chunked_prefill", False, None


def _complete(values: Values, settings: ServerSettings) -> Values:
    largest = int(values.get("--cuda-graphs") or 0)
    return (
        {"--cuda-graphs": ",".join(str(1 << n) for n in range(largest.bit_length()))} if largest else values
    )


SERVER = ServerDefinition(
    kind=ServerKind.TGI,
    title="TGI",
    mixes_steps=False,
    reserves=True,
    kv_cap=removed("--max-batch-total-tokens", ", so that memory sizes the pool"),
    kv_fraction=raised_fraction("--cuda-memory-fraction", " if it is below 1"),
    highest_fraction=1.0,
    make_room="make room with a lower --max-batch-prefill-tokens, an fp8 KV cache or more GPUs",
    max_batch_size=raised("--max-batch-size"),
    max_num_tokens=raised("--max-batch-prefill-tokens"),
    chunking=lowered("--max-batch-prefill-tokens", before="on TGI 3, "),
    frontend=raised("--max-concurrent-requests"),
    graphs_on=removed("--cuda-graphs", " 0"),
    graph_size=Knob(
        "--cuda-graphs", "extend the list in --cuda-graphs up to {value}", {"--cuda-graphs": VALUE}
    ),
    complete=_complete,
    output_field="max_new_tokens",
    pool_field="tgi_batch_max_total_tokens",
    scheduled_field="tgi_batch_current_size",
    collect=f"run {SCRAPE} under load, with TGI's start-up log as a second path",
    readers=(TgiReader,),
    metrics=_METRICS,
    options=_OPTIONS,
    environment_prefix="",
    settings_paths=("/info",),
    programs={
        rf"text-generation-(?:launcher|inference)|(?:text-generation-inference|tgi){IMAGE_TAG}": Job.SERVE
    },
    telltales=frozenset({"max_batch_prefill_tokens", "max_batch_total_tokens"}),
    find_version=version_by(rf"(?:text-generation-inference|tgi-gaudi):v?({VERSION})"),
    defaults={"launched": _defaults},
    speculation_off=removed("--speculate"),
)
