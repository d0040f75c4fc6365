"""Recognise the servers, builders and load tools in a command, and their versions."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from batchscope.analysis.readers.logs.base import VERSION, parse_version
from batchscope.records.server_log import ServerKind


class Job(Enum):
    SERVE = auto()
    SERVE_AND_LOAD = auto()  # an offline benchmark, which takes both kinds of flag
    BUILD = auto()
    FILL_TEMPLATE = auto()
    LOAD = auto()


@dataclass(frozen=True)
class Program:
    job: Job
    server: ServerKind
    words: re.Pattern[str]  # matches from the start of a word, and may look at the next


def _program(job: Job, server: ServerKind, words: str) -> Program:
    return Program(job, server, re.compile(rf"(?:\S{{0,300}}[/\\=])?(?:{words})(?:\.exe)?(?:\s|$)"))


_IMAGE_TAG = r"[\w.-]{0,40}[:@]\S+"
PROGRAMS = [
    _program(
        Job.LOAD,
        ServerKind.ANY,
        r"vllm bench serve|sglang\.(?:bench_serving|benchmark\.(?:serving|server_traffic))",
    ),
    _program(Job.SERVE_AND_LOAD, ServerKind.VLLM, r"vllm bench throughput|benchmark_throughput\.py"),
    _program(Job.SERVE_AND_LOAD, ServerKind.SGLANG, r"sglang\.bench_offline_throughput"),
    _program(Job.SERVE_AND_LOAD, ServerKind.TRTLLM, r"trtllm-bench"),
    _program(Job.SERVE_AND_LOAD, ServerKind.BATCHSCOPE, r"diagnose sweep"),
    _program(Job.SERVE, ServerKind.BATCHSCOPE, r"diagnose serve"),
    _program(Job.SERVE, ServerKind.VLLM, rf"vllm serve|vllm\.entrypoints\S+|vllm-openai|vllm{_IMAGE_TAG}"),
    _program(Job.SERVE, ServerKind.SGLANG, r"sglang serve|sglang(?:_router)?\.launch_server"),
    _program(
        Job.SERVE,
        ServerKind.TGI,
        rf"text-generation-(?:launcher|inference)|(?:text-generation-inference|tgi){_IMAGE_TAG}",
    ),
    _program(Job.SERVE, ServerKind.LLAMACPP, r"llama-server|llama\.cpp:server\S*|(?<=/)server(?= -)"),
    _program(Job.SERVE, ServerKind.OLLAMA, r"ollama serve|(?<=ollama/)ollama(?::\S+)?"),
    _program(Job.SERVE, ServerKind.TRTLLM, r"trtllm-serve"),
    _program(Job.BUILD, ServerKind.TRITON, r"trtllm-build|build\.py"),
    _program(Job.FILL_TEMPLATE, ServerKind.TRITON, r"fill_template\.py"),
    _program(
        Job.LOAD,
        ServerKind.ANY,
        r"curl|hey|ab|wrk|oha|k6|locust|genai-perf|aiperf|perf_analyzer|guidellm|evalscope|inference-benchmarker"
        r"|\S{0,60}(?:bench|client|load_?test|stress|run_generation)\S{0,60}\.py",
    ),
]
# Where no known program is named, these options tell whose the others are.
TELLTALES = {
    ServerKind.VLLM: {"max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "enforce_eager"},
    ServerKind.SGLANG: {
        "max_running_requests",
        "mem_fraction_static",
        "chunked_prefill_size",
        "cuda_graph_max_bs",
        "disable_cuda_graph",
    },
    ServerKind.TGI: {"max_batch_prefill_tokens", "max_batch_total_tokens"},
    ServerKind.LLAMACPP: {"ctx_size", "np", "ngl", "n_gpu_layers"},
    ServerKind.TRTLLM: {
        "kv_cache_config",
        "cuda_graph_config",
        "scheduler_config",
        "enable_attention_dp",
        "pytorch_backend_config",
        "disable_overlap_scheduler",
        "print_iter_log",
        "enable_iter_perf_stats",
        "max_num_tokens",
    },
}
_TRTLLM = (
    rf"(?:tensorrt[-_]llm==|(?:-b|--branch|checkout) v(?=.{{0,120}}(?i:tensorrt))|llm/release:)({VERSION})"
)
_VERSIONS = {
    ServerKind.VLLM: rf"vllm(?:==|[\w-]{{0,20}}:v)({VERSION})",
    ServerKind.SGLANG: rf"sglang(?:\[\w+\])?(?:==|:v)({VERSION})",
    ServerKind.TGI: rf"(?:text-generation-inference|tgi-gaudi):v?({VERSION})",
    ServerKind.LLAMACPP: r"(?i:llama)\S{0,40}[-_/]b(\d{4,5})\b|(?:-b|--branch|checkout) b(\d{4,5})\b",
    ServerKind.TRTLLM: _TRTLLM,
    ServerKind.TRITON: _TRTLLM,
}
# The first Triton container of each TensorRT-LLM release at which a default changed.
_CONTAINERS = {(24, 10): (0, 14), (24, 7): (0, 11), (24, 2): (0, 8), (0, 0): (0, 7)}


def find_version(server: ServerKind, text: str) -> tuple[int, ...] | None:
    if found := re.search(_VERSIONS.get(server, "$^"), text, re.ASCII):
        return parse_version(next(filter(None, found.groups()), "0"))
    if server is ServerKind.TRITON and (
        found := re.search(r"tritonserver:(\d\d\.\d\d)-trtllm", text, re.ASCII)
    ):
        return next(version for first, version in _CONTAINERS.items() if parse_version(found[1]) >= first)
    return None
