"""The CPU sets the step time: for want of a CUDA graph or of overlap, or in a front end that is full."""

import itertools
import math
from dataclasses import replace
from statistics import median

from batchscope.analysis.causes.base import (
    MAJOR,
    NOTABLE,
    Assessment,
    Branch,
    Fix,
    RuledOut,
    TimeLost,
    cause,
    counted,
    power_of_two_from,
    suspected,
)
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.replica import STEADY
from batchscope.analysis.evidence.window import NEAR, Window, typical
from batchscope.analysis.servers.knobs import Knob
from batchscope.perf.deployment import Deployment
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample

_LARGE_BATCH = 256  # above it, launching kernels is a small part of a step
_IDLE_WAIT_MS = 1000  # a loop's time includes any wait for requests
_UNPADDED_SIZES = (*range(33), 64, 128)
_CONFIRM = "the time between a request's tokens falls"
_FASTER_CORE = (
    "give the server's scheduler and front end fast cores of their own; `py-spy top` shows where "
    "they spend them"
)


@cause(Cause.HOST_BOUND, Branch.SLOW_STEPS)
def assess(window: Window) -> Assessment | None:
    return (
        _idle_device(window)
        or _eager_steps(window)
        or _busy_frontend(window)
        or _of_settings(window)
        or _idle_gpus(window)
    )


def _idle_device(window: Window) -> Assessment | None:
    timed = [
        s
        for s in window.samples
        if s.step_ms and s.device_ms and s.step_ms < _IDLE_WAIT_MS and not s.context_requests
    ]
    if 2 * len(slow := list(filter(steps.device_idles, timed))) <= len(timed):
        return None
    host_ms, device_ms = median(s.step_ms or 0 for s in slow), median(s.device_ms or 0 for s in slow)
    share = 1 - device_ms / host_ms
    if share * host_ms * len(slow) < NOTABLE * sum(sample.step_ms or 0 for sample in window.samples):
        return None  # nearly all steps prefill
    evidence = f"a step takes {host_ms:,.1f} ms, and the device works for {device_ms:,.1f} of them"
    return _measured(window, slow, share, f"the device idles for {share:.0%} of each step", evidence)


def _eager_steps(window: Window) -> Assessment | None:
    decodes = [sample for sample in window.samples if _has_graph(window, sample) is not None]
    if not (eager := [s for s in decodes if not _has_graph(window, s)]) or len(eager) < MAJOR * len(decodes):
        return None
    summary = f"batches of {typical(eager).scheduled:,} run without a CUDA graph"
    graphed = _step_times([s for s in window.replica.samples if _has_graph(window, s)])
    timed = _step_times(eager)
    if not (graphed and timed):
        if eager[0].graph is None or typical(eager).scheduled > _LARGE_BATCH:
            return None
        found = _measured(window, eager, None, summary, "the log has no step with a graph to compare")
        return replace(found, confidence=Confidence.POSSIBLE, is_suspected=True)
    largest, smallest = max(graphed)[0], min(timed)[0]
    graph_ms = median(ms for size, ms in graphed if size >= NEAR**2 * largest)
    eager_ms = median(ms for size, ms in timed if NEAR**2 * size <= smallest)
    # A larger batch takes longer in any case, but far less than in proportion.
    share = 1 - graph_ms * math.sqrt(max(1, smallest / max(1, largest))) / eager_ms
    if share < 2 * NOTABLE:
        return Assessment(RuledOut("CUDA graphs: steps are no slower without one"))
    evidence = (
        f"a step of {smallest:,} takes {eager_ms:,.1f} ms without a graph, and one of {largest:,} takes "
        f"{graph_ms:,.1f} ms with"
    )
    return _measured(window, eager, share, summary, evidence)


def _step_times(samples: list[Sample]) -> list[tuple[int, float]]:
    """Each batch's size, and its step in ms."""
    return [
        (s.scheduled, s.step_ms or 1e3 * s.scheduled / (s.output_tokens_per_s or 1))
        for s in samples
        if s.step_ms or (s.output_tokens_per_s and s.scheduled)
    ]


def _has_graph(window: Window, sample: Sample) -> bool | None:
    """Where the log does not say, the sizes that were captured do. None for a step that prefills."""
    if sample.graph is not None or sample.context_requests != 0:
        return sample.graph
    settings = window.settings
    if settings.max_graph_batch_size and sample.scheduled > settings.max_graph_batch_size:
        return False
    if window.server.graph_padding and not settings.graph_padding:
        return sample.scheduled in _UNPADDED_SIZES
    return True if settings.max_graph_batch_size else None


def _busy_frontend(window: Window) -> Assessment | None:
    cores = [sample for sample in window.samples if sample.frontend_cores is not None]
    if 2 * len(busy := [sample for sample in cores if (sample.frontend_cores or 0) >= NEAR]) <= len(cores):
        return None
    return Assessment(
        TimeLost(None),
        "the server's front-end process uses a whole core",
        [
            f"it took {median(s.frontend_cores or 0 for s in busy):.2f} cores, and one Python "
            "process has no more"
        ],
        Fix("run more front-end processes or server replicas, and stream fewer, larger chunks"),
        "each front-end process stays below one core",
        Confidence.LIKELY if window.is_long else Confidence.POSSIBLE,
        samples=busy,
    )


def _of_settings(window: Window) -> Assessment | None:
    """The log may show graphs running, or the device keeping pace, whatever the settings say."""
    settings = window.settings
    batch = (
        window.typical.scheduled
        if window.samples
        else min(window.demand or 0, settings.max_batch_size or math.inf)
    )
    name, reason, fix = _remedy(window, int(batch)) or ("", "", None)
    is_measured = any(s.graph or (s.device_ms and name == "overlap") for s in window.samples)
    is_cheap = name == "max_graph_batch_size" and (settings.max_graph_batch_size or 0) >= _LARGE_BATCH
    if fix is None or name not in settings.origins or is_measured or is_cheap or window.replica.log.simulated:
        return None
    return suspected(
        name,
        f"{reason}, so the CPU may set the step time",
        [reason + settings.source_of(name)],
        fix,
        _CONFIRM,
    )


def _idle_gpus(window: Window) -> Assessment | None:
    """One that waits for another GPU reads as busy, so the busiest one speaks for all."""
    working = sorted((s for s in window.gpus if (s.busy_share or 0) > NOTABLE / 2), key=lambda s: s.gpu)
    shares = [
        median(s.busy_share or 0 for s in same) for _, same in itertools.groupby(working, lambda s: s.gpu)
    ]
    if not shares or max(shares) >= 1 / STEADY or not (window.samples or window.clients):
        return None
    found = suspected(
        "",
        f"the busiest GPU works for only {max(shares):.0%} of the time",
        ["pauses between the clients' requests would look the same"],
        Fix(_FASTER_CORE),
        "the GPUs are nearly always busy",
    )
    return replace(found, at=working[0].place, basis=f"{counted(len(working), 'reading')} of the GPUs")


def _measured(
    window: Window, samples: list[Sample], share: float | None, summary: str, evidence: str
) -> Assessment:
    most, server = max(sample.scheduled for sample in samples), window.server
    name, reason, fix = _remedy(window, most) or ("", "", None)
    if fix is None:
        has_none = not any(sample.graph for sample in window.replica.samples) and most <= 8
        fix = _fix(server.graphs_on) if has_none else _fix(server.graph_size, power_of_two_from(most))
    fix = fix or Fix(_FASTER_CORE, deployment=lambda before: replace(before, host_ms=0))
    said = [evidence, *[reason + window.settings.source_of(name)] * bool(reason)]
    return Assessment(TimeLost(share), summary, said, fix, _CONFIRM, samples=samples)


def _remedy(window: Window, batch: int) -> tuple[str, str, Fix | None] | None:
    """The setting that leaves the CPU in the way, that in words, and its fix."""
    settings, server, largest = window.settings, window.server, window.settings.max_graph_batch_size
    if settings.cuda_graphs is False:
        return "cuda_graphs", "CUDA graphs are off", _fix(server.graphs_on)
    if largest and largest < batch:
        return (
            "max_graph_batch_size",
            f"CUDA graphs stop at a batch of {largest:,}",
            _fix(server.graph_size, power_of_two_from(batch)),
        )
    # Padding is off by default, which is worth saying only beside steps that show it.
    is_unpadded = settings.graph_padding is False or (
        settings.graph_padding is None and window.has_steps and not largest
    )
    if is_unpadded and server.graph_padding and batch not in _UNPADDED_SIZES:
        return (
            "graph_padding",
            f"no CUDA graph fits a batch of {batch:,} unpadded",
            _fix(server.graph_padding),
        )
    if settings.overlap is False and server.overlap_on:
        fix = Fix.of(server.overlap_on, deployment=lambda before: replace(before, overlap=True))
        return "overlap", "steps do not overlap the CPU's work", fix
    return None


def _fix(knob: Knob | None, size: int | None = None) -> Fix | None:
    def with_graphs(before: Deployment) -> Deployment:
        return replace(
            before,
            max_graph_tokens=size or max(before.max_graph_tokens, Deployment.max_graph_tokens),
            host_ms=0,
        )

    return Fix.of(knob, size, deployment=with_graphs) if knob else None
