"""Benchmark runs as plain text: a column for each, under trtllm-bench's labels."""

from collections.abc import Callable
from operator import attrgetter

from batchscope.records.bench import BenchRun
from batchscope.records.choices import Quant
from batchscope.terminal import printable

Cell = Callable[[BenchRun], object]
_RULE = "=" * 59

_REQUESTS = {
    "Number of requests": "request_info.num_requests",
    "Number of concurrent requests": "request_info.avg_num_concurrent_requests",
    "Average Input Length (tokens)": "request_info.avg_input_length",
    "Average Output Length (tokens)": "request_info.avg_output_length",
}
_OVERVIEW = {
    "Request Throughput (req/sec)": "performance.request_throughput_req_s",
    "Total Output Throughput (tokens/sec)": "performance.system_output_throughput_tok_s",
    "Total Token Throughput (tokens/sec)": "performance.system_total_throughput_tok_s",
    "Total Latency (ms)": "performance.total_latency_ms",
    "Average request latency (ms)": "performance.avg_request_latency_ms",
    "Per User Output Throughput [w/ ctx] (tps/user)": "performance.output_throughput_per_user_tok_s",
    "Per GPU Output Throughput (tps/gpu)": "performance.output_throughput_per_gpu_tok_s",
}
_STREAMING = {
    "Average time-to-first-token [TTFT] (ms)": "streaming_metrics.avg_ttft_ms",
    "Average time-per-output-token [TPOT] (ms)": "streaming_metrics.avg_tpot_ms",
    "Per User Output Speed (tps/user)": "streaming_metrics.token_output_speed_tok_s",
}
_BREAKDOWNS = {
    "TPOT": "streaming_metrics.tpot_percentiles",
    "TTFT": "streaming_metrics.ttft_percentiles",
    "Latency": "performance.request_latency_percentiles_ms",
}
_ENGINE: dict[str, Cell] = {
    "Effective batch": lambda run: f"{run.effective_batch:.1f}",
    "Steps": lambda run: run.steps.count,
    "Steps from a CUDA graph": lambda run: run.steps.graphed,
    "Device busy": lambda run: f"{run.steps.device_busy_share:.1%}",
    "Prompt tokens from the prefix cache": lambda run: run.steps.cached_tokens,
    "Evictions": lambda run: run.steps.paused_requests,
    "Memory (TB/s)": lambda run: run.limit and f"{run.limit.ceilings.memory_tb_per_s:.3g}",
    "Matmul (TFLOP/s)": lambda run: run.limit and f"{run.limit.ceilings.matmul_tflop_per_s:.4g}",
    "Limit, estimated (tokens/sec)": lambda run: run.limit and f"{run.limit.output_tokens_per_s:.0f}",
    "Limit set by": lambda run: run.limit and run.limit.bound_by,
    "Share of the limit reached": lambda run: run.limit and f"{run.share_of_limit:.1%}",
}


def render_runs(runs: list[BenchRun], *, streaming: bool) -> str:
    def cells(paths: dict[str, str]) -> dict[str, Cell]:
        return {label: attrgetter(path) for label, path in paths.items()}

    def breakdown(path: str, key: str) -> Cell:
        return lambda run: attrgetter(path)(run)[key]

    overview = cells(_OVERVIEW | _STREAMING if streaming else _OVERVIEW)
    if len(runs) > 1:
        first = runs[0].output_tokens_per_s
        overview["Output throughput against the first"] = lambda run: f"{run.output_tokens_per_s / first:.1%}"
    breakdowns = {
        f"[{name}] {key.upper():<7}": breakdown(path, key)
        for name, path in _BREAKDOWNS.items()
        if streaming or name == "Latency"
        for key in attrgetter(path)(runs[0])
    }
    sections = {
        "REQUEST DETAILS": cells(_REQUESTS),
        "PERFORMANCE OVERVIEW": overview,
        "LATENCY BREAKDOWN (ms)": breakdowns,
        "ENGINE AND DEVICE": _ENGINE,
    }
    names = [run.label for run in runs]
    widths = [max(12, len(name)) + 2 for name in names]
    label_width = max(len(label) for rows in sections.values() for label in rows) + 1

    def line(label: str, values: list[object]) -> str:
        texts = ("-" if v is None else f"{v:.4f}" if isinstance(v, float) else str(v) for v in values)
        return label.ljust(label_width) + "".join(map(str.rjust, texts, widths))

    lines = list(dict.fromkeys(map(_caption, runs)))
    mark = " (simulated)" if any(run.simulated for run in runs) else ""
    for title, rows in sections.items():
        lines += ["", _RULE, f"= {title}{mark}", _RULE]
        lines += [line("", [*names])] if len(runs) > 1 else []
        lines += [line(f"{label}:", [cell(run) for run in runs]) for label, cell in rows.items()]
    return printable("\n".join(lines))


def _caption(run: BenchRun) -> str:
    info = run.settings
    kind = info.dtype if info.quant is Quant.NONE else f"{info.dtype} with {info.quant}"
    return f"{info.model} in {kind} on {info.device_name}"
