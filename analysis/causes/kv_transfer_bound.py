"""Requests wait for their KV to move from a prefill server to a decode server."""

from batchscope.analysis.causes.base import MAJOR, Assessment, Branch, Capacity, Fix, RuledOut, cause, counted
from batchscope.analysis.evidence.window import Window, share_of, typical
from batchscope.records.finding import Cause, Confidence

_ADVICE = (
    "speed up the KV transfer: check that it runs over RDMA or NVLink and has not fallen back to TCP, and "
    "that an fp8 KV cache is used, which halves it. If the prefill server has a queue, add prefill servers"
)


@cause(Cause.KV_TRANSFER_BOUND, Branch.UNDERFILLED)
def assess(window: Window) -> Assessment | None:
    if all(sample.transferring is None for sample in window.samples):
        return None
    moving = [
        s
        for s in window.held
        if 2 * (s.transferring or 0) > (s.waiting or 0) and (s.transferring or 0) > max(2, MAJOR * s.active)
    ]
    if share_of(moving, window.held) < 0.5:
        most = max(sample.transferring or 0 for sample in window.samples)
        return Assessment(RuledOut(f"the KV transfer: at most {counted(most, 'request')} waited for it"))
    sample, is_sender = typical(moving), window.settings.phase == "prefill"
    return Assessment(
        Capacity(sample.scheduled or 1),
        f"{sample.transferring:,} of {sample.active:,} requests were waiting for their KV to "
        f"{'leave' if is_sender else 'arrive'}",
        [
            "their prompts are done"
            if is_sender
            else "on a decode server that wait includes the prefill server's queue and work"
        ],
        Fix(_ADVICE),
        "few requests are in transfer, and TTFT falls",
        Confidence.CERTAIN if is_sender else Confidence.LIKELY,
        samples=moving,
    )
