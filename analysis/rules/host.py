"""host_bound: the CPU sets the step time, for want of a CUDA graph or of overlap, or in a full front end."""

from statistics import median
from typing import NamedTuple

from batchscope.analysis.knobs import Knob
from batchscope.analysis.period import Period, typical
from batchscope.analysis.rules import rates
from batchscope.analysis.rules.base import Ceiling, Verdict, direct, from_setting, inferred, power_of_two_from
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample

_HOST_RATIO = 1.5  # of the loop's time to the device's
_EAGER_SLOWDOWN = 1.25
_IDLE_WAIT_MS = 1000  # a loop's time includes any wait for requests
_BUSY_CORES = 0.9
_LARGE_BATCH = 256  # above it, launching kernels is a small part of a step
_LEAST_SHARE = 0.3
_UNPADDED_SIZES = (*range(33), 64, 128)
_CONFIRM = "the time between a request's tokens falls"


class _Remedy(NamedTuple):
    setting: str  # that leaves the CPU in the way
    knob: Knob
    value: int | None
    reason: str


def check(period: Period) -> Verdict | None:
    return _slow_loop(period) or _eager_steps(period) or _busy_frontend(period)


def _slow_loop(period: Period) -> Verdict | None:
    timed = [
        s
        for s in period.samples
        if s.step_ms and s.device_ms and s.step_ms < _IDLE_WAIT_MS and not s.context_requests
    ]
    slow = [s for s in timed if device_idles(s)]
    if not slow or 2 * len(slow) <= len(timed):
        return None
    host_ms, device_ms = median(s.step_ms or 0 for s in slow), median(s.device_ms or 0 for s in slow)
    evidence = f"a step takes {host_ms:,.1f} ms, and the device works for {device_ms:,.1f} of them"
    return _verdict(
        period,
        slow,
        direct(period),
        f"the device idles for {1 - device_ms / host_ms:.0%} of each step",
        evidence,
    )


def device_idles(step: Sample) -> bool:
    return bool(step.step_ms and step.device_ms and step.step_ms >= _HOST_RATIO * step.device_ms)


def _eager_steps(period: Period) -> Verdict | None:
    decodes = [sample for sample in period.samples if has_graph(period, sample) is not None]
    eager = [sample for sample in decodes if not has_graph(period, sample)]
    if not eager or len(eager) < _LEAST_SHARE * len(decodes):
        return None
    batch = typical(eager).scheduled
    summary = f"batches of {batch:,} run without a CUDA graph"
    graphed = [
        sample for sample in period.server.samples if has_graph(period, sample) and rates.step_ms(sample)
    ]
    timed = [sample for sample in eager if rates.step_ms(sample)]
    if (not graphed or not timed) and eager[0].graph is None:
        return None  # nothing but the settings shows it
    if not graphed or not timed:
        evidence = "each step launches its kernels one by one; the log has no step with a graph to compare"
        return (
            _verdict(period, eager, Confidence.POSSIBLE, summary, evidence) if batch <= _LARGE_BATCH else None
        )
    largest, smallest = max(s.scheduled for s in graphed), min(s.scheduled for s in timed)
    graph_ms = median(rates.step_ms(s) or 0 for s in graphed if s.scheduled >= 0.8 * largest)
    eager_ms = median(rates.step_ms(s) or 0 for s in timed if s.scheduled <= 1.25 * smallest)
    # A larger batch takes longer in any case, but far less than in proportion.
    if eager_ms < _EAGER_SLOWDOWN * graph_ms * max(1, smallest / max(1, largest)) ** 0.5:
        return None
    evidence = (
        f"a step of {smallest:,} takes {eager_ms:,.1f} ms without a graph, and one of {largest:,} "
        f"takes {graph_ms:,.1f} ms with"
    )
    return _verdict(period, eager, direct(period), summary, evidence)


def has_graph(period: Period, sample: Sample) -> bool | None:
    """Where the log does not say, the sizes that were captured do. None for a step that prefills."""
    if sample.graph is not None or sample.context_requests != 0:
        return sample.graph
    settings = period.settings
    if settings.max_graph_batch_size and sample.scheduled > settings.max_graph_batch_size:
        return False
    if period.dialect.graph_padding and not settings.graph_padding:
        return sample.scheduled in _UNPADDED_SIZES
    return True if settings.max_graph_batch_size else None


def _busy_frontend(period: Period) -> Verdict | None:
    busy = [sample for sample in period.samples if (sample.frontend_cores or 0) >= _BUSY_CORES]
    if not busy or 2 * len(busy) <= sum(sample.frontend_cores is not None for sample in period.samples):
        return None
    return Verdict(
        cause=Cause.HOST_BOUND,
        confidence=inferred(period),
        summary="the server's front-end process uses a whole core",
        evidence=[
            f"it took {median(s.frontend_cores or 0 for s in busy):.2f} cores, and one Python "
            "process has no more"
        ],
        fix="run more front-end processes or server replicas, and stream fewer, larger chunks",
        confirm="each front-end process stays below one core",
        samples=busy,
    )


def _verdict(
    period: Period, samples: list[Sample], confidence: Confidence, summary: str, evidence: str
) -> Verdict:
    most = max(sample.scheduled for sample in samples)
    found = _remedy(period, most)
    knob, value, reason = found[1:] if found else (period.dialect.graph_size, power_of_two_from(most), None)
    if not found and not any(sample.graph for sample in period.server.samples) and most <= 8:
        knob, value = period.dialect.graphs_on, None
    return Verdict(
        cause=Cause.HOST_BOUND,
        confidence=confidence,
        summary=summary,
        evidence=[text for text in (evidence, reason) if text],
        knob=knob.name if knob else None,
        value=value if knob else None,
        fix=knob.advise(value) if knob else "give the server's scheduler a faster core of its own",
        change=knob.change(value) if knob else None,
        confirm=_CONFIRM,
        samples=samples,
    )


def _remedy(period: Period, batch: int | None) -> _Remedy | None:
    settings, dialect, largest = period.settings, period.dialect, period.settings.max_graph_batch_size

    def remedy(setting: str, knob: Knob | None, reason: str, value: int | None = None) -> _Remedy | None:
        return _Remedy(setting, knob, value, reason + settings.whence(setting)) if knob else None

    if settings.cuda_graphs is False:
        return remedy("cuda_graphs", dialect.graphs_on, "CUDA graphs are off")
    if largest and batch and largest < batch:
        reason = f"CUDA graphs stop at a batch of {largest:,}"
        return remedy("max_graph_batch_size", dialect.graph_size, reason, power_of_two_from(batch))
    # Padding is off by default, which is worth saying only beside steps that show it.
    by_default = settings.graph_padding is None and bool(period.samples) and not largest
    if (settings.graph_padding is False or by_default) and batch and batch not in _UNPADDED_SIZES:
        return remedy(
            "graph_padding", dialect.graph_padding, f"no CUDA graph fits a batch of {batch:,} unpadded"
        )
    if settings.overlap is False:
        return remedy("overlap", dialect.overlap_on, "steps do not overlap the CPU's work")
    return None


def ceiling(period: Period) -> Ceiling | None:
    settings, largest = period.settings, period.settings.max_graph_batch_size
    batch = period.demand and min(period.demand, settings.max_batch_size or period.demand)
    found = _remedy(period, batch)
    binds = found is not None and (found.setting != "max_graph_batch_size" or (largest or 0) < _LARGE_BATCH)
    if (found := found or _remedy(period, (largest or 0) + 1)) is None or period.server.log.simulated:
        return None
    name, knob, value, reason = found
    summary = reason.partition(" (")[0] + ", so the CPU may set the step time"
    verdict = from_setting(
        period, name, Cause.HOST_BOUND, summary, knob.name, knob.advise(value), knob.change(value)
    )
    verdict.evidence, verdict.value, verdict.confirm = [reason], value, _CONFIRM
    # The log may show graphs running, or the device keeping pace, whatever the settings say.
    measured = any(sample.graph or (sample.device_ms and name == "overlap") for sample in period.samples)
    measured |= name not in settings.origins
    requests = largest if name == "max_graph_batch_size" else None
    return Ceiling(requests=requests, verdict=verdict, binds=binds and not measured, doubtful=True)
