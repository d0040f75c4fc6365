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
    running, peak, curve = (
        level.effective_batch,
        level.peak_batch or 0,
        context.series and context.series.curve,
    )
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
    """A client's speed may include its wait, and so can show a queue but not that there is none."""
    top = series.top
    if series.unit != "tokens/s" or not top.concurrency:
        lower = series.lighter[-1] if series.lighter else None
        return _of_times(top.concurrency, lower.concurrency, top.itl_s, lower.itl_s) if lower else None
    running = (
        top.throughput * top.itl_s
        if top.itl_s
        else top.throughput / (top.client_speed or top.throughput / top.concurrency)
    )
    queues = _queues(running, top.concurrency)
    if not (queues or top.itl_s):
        return None
    scheduled = max(1, round(running)) if queues else top.concurrency
    return Sample(
        line=0, scheduled=scheduled, waiting=top.concurrency - scheduled, output_tokens_per_s=top.throughput
    )


def _of_times(clients: int, fewer: int, itl_s: float | None, earlier_itl_s: float | None) -> Sample | None:
    """Steps that grow nearly as the clients do hold them all."""
    all_run = itl_s and earlier_itl_s and fewer and itl_s / earlier_itl_s >= (clients / fewer) ** _ALL
    return Sample(line=0, scheduled=clients, waiting=0) if all_run else None


def _queues(running: float, clients: int) -> bool:
    return running <= min(_ALL * clients, clients - _ALL)
