"""Each server's options in common terms. Flags, variables, YAML keys and start-up dumps share the names."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from batchscope.perf.models import nearest_name
from batchscope.records.choices import Policy, Precision
from batchscope.records.server_log import ServerKind

Parse = Callable[[str], Any]  # gives None for a value that sets nothing
_COUNT = re.compile(r"(\d{1,15}(?:_\d{3}){0,4})(?:\.(\d{1,6}))?([kKmM]?)", re.ASCII)
_SUFFIXES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_TRUE, _FALSE = ("", "true", "1", "on", "yes", "enable"), ("false", "0", "off", "no", "disable")
GRAPH_MODE = "--compilation-config"
_UNSET = ("none", "null", "~")


def count(text: str) -> int | None:
    """0 and -1 mean "automatic" or "no limit" wherever they are allowed."""
    if (found := _COUNT.fullmatch(text)) is None:
        return None
    return int(float(f"{found[1]}.{found[2] or 0}") * _SUFFIXES[found[3]]) or None


def _leading_count(text: str) -> int | None:
    """Triton's backend reads up to the first non-digit, so 1e6 is 1."""
    return int(found[0]) or None if (found := re.match(r"\d{1,15}", text, re.ASCII)) else None


def _fraction(text: str) -> float | None:
    return float(text) if re.fullmatch(r"0?\.\d{1,20}|1(\.0{1,20})?", text, re.ASCII) else None


def _on(text: str) -> bool | None:
    return True if text.lower() in _TRUE else False if text.lower() in _FALSE else None


def _off(text: str) -> bool | None:
    return None if (value := _on(text)) is None else not value


def _given(text: str) -> bool | None:
    return text.lower() not in _UNSET or None


def _largest(text: str) -> int | None:
    return max(map(int, re.findall(r"\d{1,9}", text, re.ASCII)), default=0) or None


def _when(values: tuple[str, ...], result: object) -> Parse:
    return lambda text: result if text.lower() in values else None


def _matching(words: str, result: object, unless: str | None = None) -> Parse:
    return lambda text: result if text != unless and re.search(words, text, re.IGNORECASE) else None


def _policy(text: str) -> Policy | None:
    return next((policy for policy in Policy if policy.value in text.lower()), None)


def _precision(text: str) -> Precision | None:
    named = {"awq": Precision.INT4, "gptq": Precision.INT4, "mxfp4": Precision.MXFP4, "fp4": Precision.NVFP4}
    return next(
        (each for word, each in (named | {"fp8": Precision.FP8}).items() if word in text.lower()), None
    )


_DEPLOYMENT: list[tuple[str, str, Parse]] = [
    ("model model_path", "model", nearest_name),
    ("tensor_parallel_size tp_size tp", "tp", count),
    ("quantization", "precision", _precision),
    ("kv_cache_dtype", "kv_precision", _precision),
]
_ENGINE_LIMITS: list[tuple[str, str, Parse]] = [
    ("max_batch_size", "max_batch_size", count),
    ("max_num_tokens", "max_num_tokens", count),
    ("max_seq_len", "max_seq_len", count),
    ("tokens_per_block", "tokens_per_block", count),
]
# Each row: the option's spellings, the setting, and how its text is read.
_ROWS: dict[ServerKind | str, list[tuple[str, str, Parse]]] = {
    ServerKind.VLLM: [
        *_DEPLOYMENT,
        ("enable_prefix_caching", "prefix_cache", _on),
        ("no_enable_prefix_caching", "prefix_cache", _off),
        ("data_parallel_size dp", "replicas", count),
        ("max_num_seqs", "max_batch_size", count),
        ("max_num_active_seqs", "running_cap", count),
        ("max_num_queued_reqs", "frontend_limit", count),
        ("max_num_batched_tokens", "max_num_tokens", count),
        ("max_model_len max_seq_len", "max_seq_len", count),
        ("gpu_memory_utilization", "kv_fraction", _fraction),
        ("num_gpu_blocks_override", "kv_block_cap", count),
        ("kv_cache_memory_bytes kv_cache_memory", "kv_sized_in_bytes", _given),
        ("block_size", "tokens_per_block", count),
        ("enable_chunked_prefill chunked_prefill_enabled", "chunked_prefill", _on),
        ("no_enable_chunked_prefill", "chunked_prefill", _off),
        ("enforce_eager", "cuda_graphs", _off),
        ("optimization_level o o0", "graphs_off_by", _when(("", "0"), "--optimization-level")),
        ("compilation_config cc", "graphs_off_by", _matching(r"cudagraph_mode\W+(?:none|0)\b", GRAPH_MODE)),
        (
            "cudagraph_mode cc.cudagraph_mode compilation_config.cudagraph_mode",
            "graphs_off_by",
            _matching(r"^(?:<\w+\.)?none\b", GRAPH_MODE, unless="None"),
        ),
        (
            "max_cudagraph_capture_size max_capture_size cudagraph_capture_sizes cuda_graph_sizes",
            "max_graph_batch_size",
            _largest,
        ),
        ("no_async_scheduling", "overlap", _off),
    ],
    ServerKind.SGLANG: [
        *_DEPLOYMENT,
        ("disable_radix_cache", "prefix_cache", _off),
        ("data_parallel_size dp_size dp", "replicas", count),
        ("attn_dp_size", "attention_ranks", count),
        ("enable_dp_attention", "dp_attention", _on),
        ("max_running_requests", "max_batch_size", count),
        ("max_running_requests_cap", "running_cap", count),
        ("max_prefill_tokens", "max_num_tokens", count),
        ("chunked_prefill_size", "max_num_tokens", count),
        ("chunked_prefill_size", "chunked_prefill", lambda t: False if t == "-1" else count(t) and True),
        ("context_length context_len", "max_seq_len", count),
        ("mem_fraction_static mem_fraction mem_frac", "kv_fraction", _fraction),
        ("max_total_tokens", "kv_token_cap", count),
        ("max_total_num_tokens", "kv_tokens", count),
        ("disable_cuda_graph", "graphs_off_by", _when(_TRUE, "--disable-cuda-graph")),
        ("disable_decode_cuda_graph", "graphs_off_by", _when(_TRUE, "--disable-decode-cuda-graph")),
        ("cuda_graph_backend_decode", "graphs_off_by", _when(("disabled",), "--cuda-graph-backend-decode")),
        ("cuda_graph_max_bs", "graph_size_option", lambda _: "--cuda-graph-max-bs"),
        ("cuda_graph_max_bs cuda_graph_max_bs_decode cuda_graph_bs", "max_graph_batch_size", _largest),
        ("disable_overlap_schedule disable_overlap", "overlap", _off),
        ("speculative_algorithm speculative_algo", "speculative", _given),
    ],
    ServerKind.TGI: [
        ("max_batch_size", "max_batch_size", count),
        ("max_batch_prefill_tokens", "max_num_tokens", count),
        ("max_batch_total_tokens", "kv_token_cap", count),
        ("max_total_tokens", "max_seq_len", count),
        ("max_input_tokens max_input_length", "max_input_len", count),
        ("cuda_memory_fraction", "kv_fraction", _fraction),
        ("max_concurrent_requests", "frontend_limit", count),
        ("cuda_graphs", "max_graph_batch_size", _largest),
        ("cuda_graphs", "cuda_graphs", _when(("0", "[0]"), False)),
    ],
    ServerKind.LLAMACPP: [
        ("parallel np n_parallel", "max_batch_size", lambda text: 4 if text == "-1" else count(text)),  # auto
        ("parallel np n_parallel", "kv_shared_by_slots", _when(("-1",), True)),
        ("kv_unified kvu", "kv_shared_by_slots", _on),
        ("ctx_size c n_ctx", "kv_token_cap", count),
        ("batch_size b batch", "max_num_tokens", count),
        ("no_cont_batching nocb", "policy", _when(_TRUE, Policy.STATIC_BATCH)),
        ("threads_http", "frontend_limit", count),
    ],
    ServerKind.OLLAMA: [("num_parallel", "max_batch_size", count)],
    ServerKind.TRTLLM: [
        *_DEPLOYMENT,
        *_ENGINE_LIMITS,
        ("max_tokens", "kv_token_cap", count),
        (
            "free_gpu_memory_fraction kv_cache_free_gpu_memory_fraction kv_cache_free_gpu_mem_fraction",
            "kv_fraction",
            _fraction,
        ),
        ("enable_chunked_prefill enable_chunked_context", "chunked_prefill", _on),
        ("capacity_scheduler_policy scheduler_policy", "policy", _policy),
        ("max_draft_len num_nextn_predict_layers", "draft_tokens", count),
        ("disable_overlap_scheduler", "overlap", _off),
        ("enable_overlap_scheduler", "overlap", _on),
        ("use_cuda_graph", "cuda_graphs", _on),
        ("cuda_graph_config", "cuda_graphs", _when(_UNSET, False)),
        (
            "cuda_graph_config.max_batch_size cuda_graph_config.batch_sizes cuda_graph_max_batch_size "
            "cuda_graph_batch_sizes",
            "max_graph_batch_size",
            _largest,
        ),
        ("enable_padding padding_enabled cuda_graph_padding_enabled", "graph_padding", _on),
    ],
    # The C++ backend reads no max_batch_size or max_num_tokens from its config: only a build sets those.
    ServerKind.TRITON: [
        ("max_tokens_in_paged_kv_cache", "kv_token_cap", _leading_count),
        ("kv_cache_free_gpu_mem_fraction", "kv_fraction", _fraction),
        ("batch_scheduler_policy", "policy", _when(("max_utilization",), Policy.MAX_UTILIZATION)),
        ("gpt_model_type batching_strategy", "policy", _when(("v1",), Policy.STATIC_BATCH)),
        ("enable_chunked_context", "chunked_prefill", _on),
        ("decoupled decoupled_mode", "streaming", _on),
        ("bls_instance_count", "frontend_limit", count),
    ],
    "build": [*_ENGINE_LIMITS, ("max_input_len", "max_input_len", count)],
    ServerKind.BATCHSCOPE: [
        *_ENGINE_LIMITS,
        ("max_kv_tokens", "kv_token_cap", count),
        ("kv_fraction", "kv_fraction", _fraction),
        ("policy", "policy", _policy),
        ("frontend_limit", "frontend_limit", count),
        ("no_chunked_prefill", "chunked_prefill", _off),
        ("no_cuda_graphs", "cuda_graphs", _off),
    ],
    ServerKind.ANY: [
        (
            "concurrency max_concurrency max_concurrent_requests num_concurrent_requests num_concurrent "
            "concurrency_range concurrent_requests concurrent num_clients clients num_users users "
            "vus max_vus "
            "parallel num_threads threads num_workers workers",
            "clients",
            _largest,
        ),
        (
            "random_input_len random_input input_len isl synthetic_input_tokens_mean mean_input_tokens "
            "max_input_length sonnet_input_len input_mean input_tokens prompt_tokens",
            "prompt_tokens",
            count,
        ),
        (
            "random_output_len random_output output_len osl output_tokens_mean mean_output_tokens "
            "max_output_length sonnet_output_len output_mean output_tokens max_tokens "
            "max_new_tokens n_predict "
            "max_completion_tokens request_output_len",
            "output_tokens",
            count,
        ),
    ],
}


# Of the variables that stand for a server's options.
ENVIRONMENT_PREFIXES = {ServerKind.TGI: "", ServerKind.LLAMACPP: "llama_arg_", ServerKind.OLLAMA: "ollama_"}


@functools.cache
def _spelt_out(table: ServerKind | str) -> tuple[list[tuple[str, str, Parse]], frozenset[str]]:
    """A row for each spelling, and the spellings."""
    rows = [(name, setting, parse) for names, setting, parse in _ROWS[table] for name in names.split()]
    return rows, frozenset(row[0] for row in rows)


class Options:
    def __init__(self, table: ServerKind | str) -> None:
        self._table = table
        self._rows, self.names = _spelt_out(table)

    @functools.cached_property
    def _in_dump(self) -> re.Pattern[str]:
        names = "|".join(sorted(map(re.escape, self.names), key=len, reverse=True))
        # As Python, Rust and JSON print a value.
        return re.compile(
            rf"(?<![\w.])({names})[=:](?:Some\()?(\[[^\]]{{0,2000}}\]|<[^>]{{0,99}}>|[\w./-]{{0,128}})(.?)"
        )

    def read(self, given: dict[str, str]) -> Iterator[tuple[str, str, object]]:
        """Each option that sets something, with the setting and its value. A later row overrides."""
        for name, setting, parse in self._rows:
            if name in given and (value := parse(given[name])) is not None:
                yield name, setting, value

    def settings_of(self, name: str) -> list[str]:
        return [setting for spelling, setting, _ in self._rows if spelling == name]

    def spellings_of(self, name: str) -> set[str]:
        rows = (names.split() for names, _, _ in _ROWS[self._table])
        return {name, *(spelling for row in rows if name in row for spelling in row)}

    def read_dump(self, text: str) -> tuple[dict[str, object], int]:
        """The settings in a squeezed dump of arguments, and the offset at which the last one ends."""
        given: dict[str, str] = {}
        end = 0
        for found in self._in_dump.finditer(text):
            name, value, after = found.groups()
            is_whole = after in (",", "}", ")") or value.endswith(("]", ">"))
            if not is_whole:  # cut short, or the line's last
                value = word[0] if (word := re.match("True|False|true|false", value)) else ""
            if value and name not in given:
                given[name], end = value, found.end()
        return {setting: value for _, setting, value in self.read(given)}, end


def normal_name(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_").lower()
