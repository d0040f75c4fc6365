"""Triton, with the TensorRT-LLM backend."""

import re
from collections.abc import Iterator

from batchscope.analysis.formats.log_reader import parse_version
from batchscope.analysis.formats.metrics.scrape import Metrics, Reading
from batchscope.analysis.formats.options import Options, count, fraction, is_on, when
from batchscope.analysis.servers import trtllm
from batchscope.analysis.servers.base import Default, Job, ServerDefinition, Tuned, is_before
from batchscope.analysis.servers.exports import uncapped
from batchscope.analysis.servers.knobs import VALUE, Knob, chosen, raised_fraction, removed
from batchscope.analysis.servers.triton_log import BUILD_OPTIONS, TritonReader
from batchscope.analysis.servers.trtllm_log import TrtllmStartReader
from batchscope.records.choices import Policy
from batchscope.records.iteration import EngineInfo
from batchscope.records.server_log import Role, ServerKind, Stage
from batchscope.records.server_settings import Origin, Precedence, ServerSettings

_PBTXT = "tensorrt_llm/config.pbtxt"
_BUILD = "trtllm-build"
# The first Triton container of each TensorRT-LLM release at which a default changed.
_CONTAINERS = {(24, 10): (0, 14), (24, 7): (0, 11), (24, 2): (0, 8), (0, 0): (0, 7)}


def _leading_count(text: str) -> int | None:
    """Triton's backend reads up to the first non-digit, so 1e6 is 1."""
    return int(found[0]) or None if (found := re.match(r"\d{1,15}", text, re.ASCII)) else None


# The C++ backend reads no max_batch_size or max_num_tokens from its config: only a build sets those.
_OPTIONS = Options(
    [
        ("max_tokens_in_paged_kv_cache", "kv_token_cap", _leading_count),
        ("kv_cache_free_gpu_mem_fraction", "kv_fraction", fraction),
        ("batch_scheduler_policy", "policy", when(("max_utilization",), Policy.MAX_UTILIZATION)),
        ("gpt_model_type batching_strategy", "policy", when(("v1",), Policy.STATIC_BATCH)),
        ("enable_chunked_context", "chunked_prefill", is_on),
        ("decoupled decoupled_mode", "streaming", is_on),
        ("bls_instance_count", "frontend_limit", count),
    ]
)


def _stages(reading: Reading) -> list[Stage]:
    """Triton's models keep the template's names, perhaps with something added."""
    name = reading.labels.get("model", "")
    if not any(concept.startswith("stage") for concept in reading.values):
        return []
    word = next((word for word in ("bls", "preprocessing", "postprocessing") if word in name), None)
    role = Role.WHOLE if word == "bls" or "ensemble" in name else Role.FRONTEND if word else Role.ENGINE
    queue_us, total_us = reading.values.get("stage_queue_us"), reading.values.get("stage_total_us")
    return [
        Stage(
            name=name,
            role=role,
            line=reading.lines.get("stage_queue_us", reading.line),
            knob=f"{word}_instance_count" if word else None,
            queue_s=None if queue_us is None else queue_us / 1e6,
            total_s=None if total_us is None else total_us / 1e6,
            pending=reading.count("stage_pending"),
        )
    ]


_METRICS = Metrics(
    "nv_",
    {
        "active": "trt_llm_request_metrics/active",
        "scheduled": "trt_llm_request_metrics/scheduled",
        "context_requests": "trt_llm_request_metrics/context",
        "max_batch_size": "trt_llm_request_metrics/max",
        "kv_blocks": "trt_llm_kv_cache_block_metrics/max",
        "kv_blocks_used": "trt_llm_kv_cache_block_metrics/used",
        "kv_blocks_free": "trt_llm_kv_cache_block_metrics/free",
        "tokens_per_block": "trt_llm_kv_cache_block_metrics/tokens_per",
        "context_tokens": "trt_llm_inflight_batcher_metrics/total_context_tokens "
        "trt_llm_v1_metrics/total_context_tokens",
        "paused": "trt_llm_inflight_batcher_metrics/paused_requests "
        "trt_llm_inflight_batcher_metrics/terminated_requests",
        "lockstep": "trt_llm_v1_metrics/empty_generation_slots trt_llm_v1_metrics/total_generation_tokens",
        "steps": "trt_llm_general_metrics/iteration_counter",
        # These say nothing of the engine's batch, but show a backlog at the Python models around it.
        "stage_total_us": "inference_request_duration_us",
        "stage_queue_us": "inference_queue_duration_us",
        "stage_pending": "inference_pending_request_count",
    },
    stated=lambda reading: {"policy": Policy.STATIC_BATCH if "lockstep" in reading.values else None},
    stages=_stages,
)


def _find_version(text: str) -> tuple[int, ...] | None:
    found = re.search(r"tritonserver:(\d\d\.\d\d)-trtllm", text, re.ASCII)
    shipped = (
        version for first, version in _CONTAINERS.items() if found and parse_version(found[1]) >= first
    )
    return trtllm.SERVER.find_version(text) or next(shipped, None)


def _build_defaults(settings: ServerSettings) -> Iterator[Default]:
    if is_before(settings, 0, 8):
        return  # each model had a build script, with defaults of its own
    if is_before(settings, 0, 11):
        yield "max_batch_size", 1, None
        return
    doubt = None if settings.version else "from 0.14 (256 from 0.11, and 1 before)"
    yield "max_batch_size", 256 if is_before(settings, 0, 14) else 2048, doubt
    yield "max_num_tokens", 8192, None


def _defaults(settings: ServerSettings) -> Iterator[Default]:
    yield "policy", Policy.GUARANTEED_NO_EVICT, None
    yield "chunked_prefill", False, None


def _derive(settings: ServerSettings) -> None:
    asked = settings.policy is Policy.MAX_UTILIZATION and settings.precedence("policy") is Precedence.ASKED
    if asked and settings.streaming and not settings.chunked_prefill:
        remark = "forced, as the model is decoupled and not chunked; max_utilization is set at"
        origin = Origin(settings.origins["policy"].place, Precedence.ASKED, remark)
        settings.state("policy", Policy.GUARANTEED_NO_EVICT, origin)


def _rebuilt(name: str, after: str = "") -> Knob:
    advice = f"rebuild the engine with {_BUILD} --{name} {VALUE}{after}"
    return Knob(name, advice, {f"--{name}": VALUE}, where=_BUILD)


def _export(values: Tuned, engine: EngineInfo | None) -> list[str]:
    chunked = values.get("chunked_prefill")
    build = [f"--{name} {values[name]}" for name in ("max_num_tokens", "max_batch_size") if name in values]
    build += ["--use_paged_context_fmha enable"] * bool(chunked)
    policy = values.get("policy")
    parameters = {
        "enable_chunked_context": None if chunked is None else str(chunked).lower(),
        "max_tokens_in_paged_kv_cache": values.get("max_kv_tokens"),
        "kv_cache_free_gpu_mem_fraction": values.get("kv_fraction"),
        "batch_scheduler_policy": None if policy is Policy.STATIC_BATCH else policy,
    }
    stated = [
        f'parameters: {{ key: "{key}" value: {{ string_value: "{value}" }} }}'
        for key, value in parameters.items()
        if value
    ]
    lines = ["# rebuild the engine, with your other flags", " ".join(["trtllm-build", *build])] * bool(build)
    lines += ["# in tensorrt_llm/config.pbtxt", *stated] * bool(stated)
    lines += ["# batch_scheduler_policy cannot select static batches"] * (policy is Policy.STATIC_BATCH)
    return lines + uncapped(values, "max_tokens_in_paged_kv_cache")


SERVER = ServerDefinition(
    kind=ServerKind.TRITON,
    title="Triton with TensorRT-LLM",
    chunks_by_block=True,
    reserves=True,
    kv_cap=removed("max_tokens_in_paged_kv_cache", where=_PBTXT),
    kv_fraction=raised_fraction("kv_cache_free_gpu_mem_fraction", where=_PBTXT),
    make_room="free memory by rebuilding the engine with a lower --max_num_tokens",
    max_batch_size=_rebuilt("max_batch_size", " (max_batch_size in config.pbtxt does not set this limit)"),
    max_num_tokens=_rebuilt("max_num_tokens"),
    chunking=chosen(
        "enable_chunked_context",
        "true",
        _PBTXT,
        ", on an engine built with --use_paged_context_fmha enable --max_num_tokens {value}",
    ),
    in_flight=chosen(
        "gpt_model_type", "inflight_fused_batching", _PBTXT, ", on an engine built with a paged KV cache"
    ),
    reserve_less=chosen(
        "batch_scheduler_policy",
        "max_utilization",
        _PBTXT,
        " (a decoupled model also needs enable_chunked_context)",
    ),
    admit_fewer=chosen("batch_scheduler_policy", "guaranteed_no_evict", _PBTXT),
    frontend=Knob(
        "bls_instance_count",
        "raise bls_instance_count (instance_group.count in tensorrt_llm_bls/config.pbtxt) to {value}, or "
        "send requests to the ensemble model",
        {"bls_instance_count": VALUE},
        where="tensorrt_llm_bls/config.pbtxt",
    ),
    pool_field='"Max KV cache blocks"',
    scheduled_field='"Scheduled Requests"',
    collect="run `tritonserver --log-verbose=1`, and analyze the whole log after a minute of load",
    readers=(TritonReader, TrtllmStartReader),
    metrics=_METRICS,
    options=_OPTIONS,
    build_options=BUILD_OPTIONS,
    settings_paths=("/v2/models/tensorrt_llm/config",),
    programs={r"trtllm-build|build\.py": Job.BUILD, r"fill_template\.py": Job.FILL_TEMPLATE},
    find_version=_find_version,
    defaults={"engine_built": _build_defaults, "launched": _defaults},
    derive=_derive,
    export=_export,
)
