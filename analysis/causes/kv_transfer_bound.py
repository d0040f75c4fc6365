"""Requests wait for their KV to move from a prefill server to a decode server."""

from statistics import median

from batchscope.analysis.causes.base import (
    MAJOR,
    Assessment,
    Branch,
    Capacity,
    Fix,
    RuledOut,
    cause,
    counted,
    describe_batch,
)
from batchscope.analysis.evidence.window import Window, share_of, typical
from batchscope.records.finding import Cause, Confidence

_ADVICE = (
    "speed up the KV transfer: check that it runs over RDMA or NVLink and has not fallen back to TCP, and "
    "that an fp8 KV cache is used, which halves it. If the prefill server has a queue, add prefill servers"
)
_SLOW_MS = 1000  # even a long prompt's KV crosses a fast link in a fraction of this


@cause(Cause.KV_TRANSFER_BOUND, Branch.UNDERFILLED)
def assess(window: Window) -> Assessment | None:
    counts = [sample.transferring for sample in window.samples if sample.transferring is not None]
    times_ms = [sample.transfer_ms for sample in window.samples if sample.transfer_ms]
    if not (counts or times_ms):
        return None
    took = [f"a transfer takes {median(times_ms) / 1e3:,.2f} s"] if times_ms else []
    moving = [
        s for s in window.held if (s.transferring or 0) > max(2, (s.waiting or 0) / 2, MAJOR * s.active)
    ]
    if share_of(moving, window.held) >= 0.5:
        sample, is_sender = typical(moving), window.settings.phase == "prefill"
        way = "leave" if is_sender else "arrive"
        summary = f"{sample.transferring:,} of {sample.active:,} requests were waiting for their KV to {way}"
        took = took or [
            "their prompts are done"
            if is_sender
            else "that wait includes the prefill server's queue and work"
        ]
    elif window.held and not counts and median(times_ms) >= _SLOW_MS:
        moving, summary = window.held, describe_batch(window)
    else:
        found = took[0] if took else f"at most {counted(max(counts), 'request')} waited for it"
        return Assessment(RuledOut(f"the KV transfer: {found}"))
    confirm = "few requests are in transfer, and TTFT falls"
    return Assessment(
        Capacity(typical(moving).scheduled or 1),
        summary,
        took,
        Fix(_ADVICE),
        confirm,
        Confidence.LIKELY,
        samples=moving,
    )
