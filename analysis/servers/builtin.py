"""The built-in engine."""

from batchscope.analysis.formats.metrics.scrape import Metrics
from batchscope.analysis.formats.options import ENGINE_LIMITS, Options, count, fraction, is_off, policy
from batchscope.analysis.servers.base import Job, ServerDefinition, Tuned
from batchscope.analysis.servers.builtin_log import BuiltinReader
from batchscope.analysis.servers.knobs import VALUE, Knob, raised, raised_fraction, removed
from batchscope.records.iteration import EngineInfo
from batchscope.records.server_log import ServerKind

_OPTIONS = Options(
    [
        *ENGINE_LIMITS,
        ("max_kv_tokens", "kv_token_cap", count),
        ("kv_fraction", "kv_fraction", fraction),
        ("policy", "policy", policy),
        ("frontend_limit", "frontend_limit", count),
        ("no_chunked_prefill", "chunked_prefill", is_off),
        ("no_cuda_graphs", "cuda_graphs", is_off),
        ("no_prefix_cache", "prefix_cache", is_off),
    ]
)


_METRICS = Metrics(
    "batchscope_",
    {
        "scheduled": "scheduled_requests",
        "queued": "waiting_requests",
        "kv_blocks": "kv_blocks_max",
        "kv_blocks_used": "kv_blocks_used",
        "kv_blocks_reserved": "kv_blocks_reserved",
        "tokens_per_block": "tokens_per_block",
        "max_batch_size": "max_batch_size",
        "max_num_tokens": "max_num_tokens",
        "evictions": "paused_requests_total",
        "finished": "requests_total",
        "prompt_tokens": "context_tokens_total",
        "output_tokens": "generated_tokens_total",
    },
)


def _policy(name: str) -> Knob:
    return Knob("--policy", f"use --policy {name}", {"--policy": name})


def _export(values: Tuned, engine: EngineInfo | None) -> list[str]:
    flags = [
        f"--{name.replace('_', '-')} {value}" for name, value in values.items() if name != "chunked_prefill"
    ]
    return [" ".join(flags + ["--no-chunked-prefill"] * (values.get("chunked_prefill") is False))]


SERVER = ServerDefinition(
    kind=ServerKind.BATCHSCOPE,
    title="the built-in engine",
    chunks_by_block=True,
    reserves=True,
    runs_on_cpus=True,
    kv_cap=Knob(
        "--max-kv-tokens", "remove --max-kv-tokens (0 lifts a scenario's cap)", {"--max-kv-tokens": "0"}
    ),
    kv_fraction=raised_fraction("--kv-fraction"),
    make_room="free memory by lowering --max-num-tokens",
    max_batch_size=raised("--max-batch-size"),
    max_num_tokens=raised("--max-num-tokens"),
    chunking=Knob(
        "--max-num-tokens",
        "lower --max-num-tokens to {value}, with chunked prefill on",
        {"--max-num-tokens": VALUE, "--chunked-prefill": None},
        ("--no-chunked-prefill",),
    ),
    in_flight=_policy("guaranteed_no_evict"),
    reserve_less=_policy("max_utilization"),
    admit_fewer=_policy("guaranteed_no_evict"),
    frontend=raised("--frontend-limit", ", or remove it"),
    graphs_on=removed("--no-cuda-graphs"),
    overlap_on=removed("--no-overlap"),
    pool_field="the KV pool in the start-up memory budget",
    scheduled_field="scheduled_requests",
    collect="run `diagnose serve --iteration-log FILE`, and analyze the file after a minute of load",
    readers=(BuiltinReader,),
    metrics=_METRICS,
    options=_OPTIONS,
    programs={"diagnose sweep": Job.SERVE_AND_LOAD, "diagnose serve": Job.SERVE},
    export=_export,
    prefix_cache_on=removed("--no-prefix-cache"),
)
