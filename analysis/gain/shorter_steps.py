"""The gain of a fix that leaves the batch as it is, and shortens its steps."""

import math
from statistics import fmean, median

from batchscope.analysis.gain import wording
from batchscope.analysis.gain.pace import Pace, mean_step
from batchscope.analysis.period import Period
from batchscope.analysis.rules import host, prefill, rates
from batchscope.analysis.rules.base import Verdict
from batchscope.records.finding import Prediction

_IDLE_REMOVED = 0.5
_REGROUPED = 1.15  # quicker steps meet the arrivals differently, which can make better batches
_LATE_CHUNK = 2  # a prompt's last chunk attends to twice as much as its mean one


def without_host(period: Period, verdict: Verdict, pace: Pace) -> Prediction:
    steps = [(s.step_ms, s.device_ms) for s in period.samples if s.step_ms and s.device_ms]
    overlap = period.dialect.overlap_on
    slow = verdict.samples or []
    if steps and any(host.device_idles(sample) for sample in slow):
        if overlap and verdict.knob == overlap.name:
            after_ms = [max(device_ms, ms - device_ms) for ms, device_ms in steps]
            said = "the host's work then runs beside the device's, and the longer sets the step"
        else:
            after_ms = [ms - _IDLE_REMOVED * max(0, ms - device_ms) for ms, device_ms in steps]
            said = "between half and all of the device's idle time goes"
        now_ms, device_ms = fmean(ms for ms, _ in steps), fmean(ms for _, ms in steps)
        measured = f"a step takes {now_ms:,.1f} ms, of which the device works for {device_ms:,.1f}"
        return wording.of_ratios(
            now_ms / fmean(after_ms), _REGROUPED * now_ms / device_ms, pace.tokens_per_s, [said, measured]
        )

    graphed = [
        (s.scheduled, ms)
        for s in period.server.samples
        if host.has_graph(period, s) and (ms := rates.step_ms(s))
    ]
    eager = [
        (s.scheduled, ms) for s in slow if host.has_graph(period, s) is False and (ms := rates.step_ms(s))
    ]
    if not graphed or not eager:
        return wording.lacking(
            "the time of a step that ran from a CUDA graph, or the device's time of each step"
        )
    largest = max(graphed)[0]
    graph_ms = median(ms for batch, ms in graphed if batch == largest)
    share = len(eager) / len(period.samples)
    least_saved_ms = fmean(max(0, ms - graph_ms * max(1, batch / largest)) for batch, ms in eager)
    most_saved_ms = fmean(max(0, ms - graph_ms * min(1, batch / largest)) for batch, ms in eager)
    low, high = (
        pace.step_ms / max(graph_ms / 2, pace.step_ms - share * ms) for ms in (least_saved_ms, most_saved_ms)
    )
    said = f"a graph's step, {graph_ms:,.1f} ms at a batch of {largest:,}, grows at most in proportion"
    return wording.of_ratios(low, high, pace.tokens_per_s, [said])


def with_chunks(period: Period, verdict: Verdict, pace: Pace) -> Prediction:
    """The prompts' work stays. Each chunk reads the weights again, and carries the decodes for nothing."""
    long = [sample for sample in verdict.samples or [] if sample.step_ms and sample.context_tokens]
    if not long or pace.decode is None:
        return wording.lacking(
            "the times of single steps, both of those that prefill and of those that decode"
        )
    stall, chunk_tokens, decode_ms = mean_step(long), prefill.advised_chunk_tokens(period), pace.decode.ms
    timed = [sample for sample in period.samples if sample.step_ms]
    total_ms = sum(sample.step_ms or 0 for sample in timed)
    chunks = sum(max(0, math.ceil((sample.context_tokens or 0) / chunk_tokens) - 1) for sample in timed)
    decodes_ms = sum(sample.step_ms or 0 for sample in timed if not sample.context_tokens)
    chunk_ms = stall.ms * min(1, chunk_tokens / stall.size)
    dearest_ms = max((s.step_ms or 0) * min(1, chunk_tokens / (s.tokens or 1)) for s in long)
    pauses = wording.outwards(chunk_ms / _LATE_CHUNK, min(stall.ms, _LATE_CHUNK * dearest_ms + decode_ms))
    low, high = (
        total_ms / (total_ms + chunks * decode_ms),
        total_ms / (total_ms - min(decodes_ms, 0.9 * total_ms)),
    )
    said = [
        f"chunks of {chunk_tokens:,} tokens cost up to twice what the measured prefills do a token",
        f"a prefill of {stall.size:,.0f} tokens takes {stall.ms:,.0f} ms now",
    ]
    return wording.of_ratios(low, high, pace.tokens_per_s, said, pauses)
