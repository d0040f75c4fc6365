"""Sum up an in-process run, by trtllm-bench's definitions."""

import numpy as np

from batchscope.analysis.stats.full_load import Interval
from batchscope.analysis.stats.statistics import describe
from batchscope.analysis.stats.tally import Floats
from batchscope.records.bench import (
    BenchRun,
    Bound,
    Performance,
    RequestInfo,
    Served,
    StepTotals,
    StreamingMetrics,
)
from batchscope.records.iteration import EngineInfo, Iteration


def summarize_run(
    label: str,
    info: EngineInfo,
    clients: int,
    served: list[Served],
    steps: list[Iteration],
    limit: Bound | None,
) -> BenchRun:
    """`served` is in the order of sending."""
    columns = [(s.input_tokens, len(s.tokens), s.start_s, s.times_s[0], s.times_s[-1]) for s in served]
    inputs, outputs, start_s, first_s, end_s = np.array(columns, dtype=float).T
    whole = Interval(float(start_s.min()), float(end_s.max()))
    full = Interval(
        whole.start_s, float(end_s[end_s > start_s.max()].min())
    )  # until a client has no next request
    latency_s, ttft_ms, decode_s = end_s - start_s, (first_s - start_s) * 1e3, end_s - first_s
    tpot_ms = decode_s / np.maximum(outputs - 1, 1) * 1e3
    speeds = np.divide(1e3, tpot_ms, out=np.zeros_like(tpot_ms), where=tpot_ms > 0)
    tokens_per_s = float(outputs.sum()) / whole.seconds
    began_s, taken_s, scheduled = np.array(
        [(s.start_s, s.step_ms / 1e3, s.scheduled_requests) for s in steps]
    ).T
    return BenchRun(
        concurrency=clients,
        completed=len(served),
        failed=0,
        failures={},
        mean_input_tokens=float(inputs.mean()),
        output_tokens=int(outputs.sum()),
        output_tokens_estimated=False,
        output_tokens_per_s=round(tokens_per_s, 3),
        overall_output_tokens_per_s=round(tokens_per_s, 3),
        requests_per_s=round(len(served) / whole.seconds, 3),
        effective_batch=round(full.mean_count(began_s, began_s + taken_s, scheduled), 3),
        ttft_ms=describe(ttft_ms),
        itl_ms=describe(np.concatenate([np.diff(each.times_s) for each in served]) * 1e3),
        latency_ms=describe(latency_s * 1e3),
        start_s=whole.start_s,
        full_load_start_s=full.start_s,
        full_load_end_s=full.end_s,
        end_s=whole.end_s,
        simulated=info.simulated,
        label=label,
        settings=info,
        performance=Performance(
            request_throughput_req_s=len(served) / whole.seconds,
            system_output_throughput_tok_s=tokens_per_s,
            system_total_throughput_tok_s=tokens_per_s + float(inputs.sum()) / whole.seconds,
            total_latency_ms=whole.seconds * 1e3,
            avg_request_latency_ms=float(latency_s.mean()) * 1e3,
            output_throughput_per_user_tok_s=float((outputs / latency_s).mean()),
            output_throughput_per_gpu_tok_s=tokens_per_s,
            request_latency_percentiles_ms=_breakdown(latency_s * 1e3),
        ),
        streaming_metrics=StreamingMetrics(
            avg_ttft_ms=float(ttft_ms.mean()),
            avg_tpot_ms=float(tpot_ms.mean()),
            token_output_speed_tok_s=float(speeds.mean()),
            ttft_percentiles=_breakdown(ttft_ms),
            tpot_percentiles=_breakdown(tpot_ms),
        ),
        request_info=RequestInfo(
            num_requests=len(served),
            avg_input_length=float(inputs.mean()),
            avg_output_length=float(outputs.mean()),
            avg_num_concurrent_requests=float(latency_s.sum()) / whole.seconds,
        ),
        steps=StepTotals(
            count=len(steps),
            graphed=sum(step.graph_batch_size is not None for step in steps),
            device_busy_share=round(
                sum(step.device_ms or 0 for step in steps) / 1e3 / float(taken_s.sum()), 4
            ),
            cached_tokens=sum(step.cached_tokens for step in steps),
            paused_requests=sum(step.paused_requests for step in steps),
        ),
        limit=limit,
        share_of_limit=round(tokens_per_s / limit.output_tokens_per_s, 4) if limit else None,
    )


def _breakdown(values: Floats) -> dict[str, float]:
    """With no interpolation: the 99th percentile of 100 values is the largest."""
    ordered: list[float] = sorted(values.tolist())
    percentiles = {f"p{percent}": ordered[len(ordered) * percent // 100] for percent in (50, 90, 95, 99)}
    return percentiles | {"minimum": ordered[0], "maximum": ordered[-1], "average": float(values.mean())}
