"""What the clients' timings imply of the engine, as a sample like those that servers log."""

from batchscope.analysis.evidence.window import Context
from batchscope.analysis.stats.curve import Series
from batchscope.records.load import Level
from batchscope.records.server_log import Sample

_ALL = 0.8  # of the clients: a mean batch this large may hold them all, between their requests
_LEAST_MEASURABLE_BATCH = 0.25  # below it, replies arrive too nearly at once to show a batch


def implied_sample(context: Context, cached_tokens: float) -> Sample | None:
    if context.level:
        return _of_level(context, context.level, cached_tokens)
    return _of_table(context.series) if context.series else None


def _of_level(context: Context, level: Level, cached_tokens: float) -> Sample | None:
    lightest = min(context.levels, key=lambda each: each.concurrency, default=level)
    if (
        lightest.effective_batch if lightest.decoding is None else lightest.decoding
    ) < _LEAST_MEASURABLE_BATCH:
        return None
    running = level.effective_batch
    peak = level.peak_batch or 0
    curve = context.series and context.series.curve
    if not level.audit and level.requests_per_s is None:  # the first run folders left prefill out of it
        running *= lightest.concurrency / max(lightest.effective_batch, 1e-6)
    scales = curve and curve.gain >= _ALL * curve.step
    queues = not scales and _queues(max(running, peak), level.concurrency)
    is_at_peak = level.steady and _ALL * peak <= running < peak - 0.5
    scheduled = max(1, peak if is_at_peak else round(running)) if queues else level.concurrency
    prompt = level.mean_input_tokens and max(0.0, level.mean_input_tokens - cached_tokens)
    return Sample(
        line=0,
        scheduled=scheduled,
        waiting=level.concurrency - scheduled,
        output_tokens_per_s=level.output_tokens_per_s,
        prompt_tokens_per_s=prompt and level.requests_per_s and prompt * level.requests_per_s,
    )


def _of_table(series: Series) -> Sample | None:
    top, gauges = series.top, series.top.gauges
    rate = top.throughput if series.unit == "tokens/s" else None
    running = gauges.get("running") or _running_in(series)
    if not (running and (top.concurrency or "waiting" in gauges)):
        return None
    if "running" not in gauges and not _queues(running, top.concurrency):
        running = top.concurrency
    prompt = gauges.get("prompt_tokens")
    output = gauges.get("output_tokens")
    scheduled = max(1, round(running))
    return Sample(
        line=0,
        scheduled=scheduled,
        waiting=round(gauges.get("waiting", max(0, top.concurrency - scheduled))),
        kv_usage=gauges.get("kv_usage"),
        hit_rate=gauges.get("hit_rate"),
        accepted_length=gauges.get("accepted_length"),
        output_tokens_per_s=rate,
        prompt_tokens_per_s=rate * prompt * (1 - gauges.get("hit_rate", 0)) / output
        if rate and prompt and output
        else None,
    )


def _running_in(series: Series) -> float | None:
    """By Little's law, from the time between tokens. With no throughput, by how that time grew."""
    top, lower = series.top, series.lighter[-1] if series.lighter else None
    if "waiting" in top.gauges:
        return top.concurrency - top.gauges["waiting"] if top.concurrency > top.gauges["waiting"] else None
    if series.unit == "tokens/s" and top.itl_s:
        return top.throughput * top.itl_s
    if series.unit == "tokens/s" and top.client_speed:  # it may include the wait, and so hide a queue
        running = top.throughput / top.client_speed
        return running if _queues(running, top.concurrency) else None
    if lower and lower.concurrency and lower.itl_s and top.itl_s:
        all_run = top.itl_s / lower.itl_s >= (top.concurrency / lower.concurrency) ** _ALL
        return top.concurrency if all_run else None
    return None


def _queues(running: float, clients: int) -> bool:
    return running <= min(_ALL * clients, clients - _ALL)
