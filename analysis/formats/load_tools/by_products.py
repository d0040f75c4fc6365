"""What load tools leave beside their results. These hold prompts, and tables that are not curves."""

import re

_AIPERF = "give profile_export_aiperf.json, or its folder"
_GUIDELLM = "give its JSON report"
_JSON_START = rb'\s*\{\s*(?:"(?:schema_version|aiperf_version|benchmark_id)"\s*:\s*(?:"[^"]*"|\w+)\s*,\s*)*'
_SIGNS = [
    (re.compile(sign), f"{tool} writes it beside its result; {advice}")
    for tool, advice, signs in (
        (
            "AIPerf",
            _AIPERF,
            (
                _JSON_START + rb'"data"\s*:\s*\[\s*\{\s*"session_(?:id|num)"',  # prompts, or replies
                _JSON_START + rb'"timeslices"\s*:',
                _JSON_START + rb'"(?:metadata"\s*:\s*\{\s*")?aggregation_type"\s*:',
                _JSON_START + rb'"sweep_id"\s*:',  # a run's config
                _JSON_START + rb'"phases"\s*:\s*\[\s*\{\s*"end_ns"',
                _JSON_START + rb'"summary"\s*:\s*\{\s*"endpoints_configured"',  # the server's metrics
                rb'\{"endpoint_url"\s*:[^{}]*"endpoint_latency_ns"',
                rb'\{"metadata"\s*:\s*\{[^{}]*"request_start_ns"',  # raw requests
                rb'\{"gpu_index"\s*:',
                rb"# AIPerf |Metric,avg,min,|Timeslice,|metric,mean,std,min,max,cv,",
                rb"[^\n]*_avg_mean,\w+_avg_std,",
                rb"(?s)\d{4}-[\d :.,-]{1,40} - .{0,2000}?"
                rb" - (?:system_controller|SystemController|aiperf\.[\w.]+) - ",
            ),
        ),
        (
            "GuideLLM",
            _GUIDELLM,
            (
                rb'"?Run Info"?[,;]',
                rb"(?si)\s*<!DOCTYPE html>.{0,4000}?GuideLLM",
                rb"(?s)(?:args|benchmarks):\n.*?\n +(?:run_index|measure_start_time): ",
            ),
        ),
        (
            "vllm bench serve",
            "give the file that --save-result wrote",
            (rb'\s*\[\s*\{\s*"benchmark"\s*:\s*\{\s*"name"\s*:\s*"vLLM benchmark"',),
        ),
    )
    for sign in signs
]
_CONSOLE_TITLE = b"NVIDIA AIPerf | "


def recognise(head: bytes) -> str | None:
    """Why this file is left out, and what to give instead."""
    return next((why for sign, why in _SIGNS if sign.match(head)), None)


def recognise_console(head: bytes) -> str | None:
    """Only its tables are left out, since a paste may hold a server's log too."""
    return f"AIPerf's printed tables are not read; {_AIPERF}" if _CONSOLE_TITLE in head else None
