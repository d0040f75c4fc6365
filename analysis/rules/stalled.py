"""engine_stalled: requests are present and nothing advances."""

from batchscope.analysis.period import Period
from batchscope.analysis.progress import advances
from batchscope.analysis.rules.base import Verdict, counted
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import EventKind

FIX = (
    "no batching setting causes this. Run `py-spy dump --pid PID` on each engine and worker process to see "
    "where it waits (often a collective, a compilation or a transfer), then restart the server"
)


def check(period: Period) -> Verdict | None:
    server, own = period.server, {id(sample) for sample in period.busy}
    frozen = [sample for sample in server.stalls if id(sample) in own]
    last_progress = max((s.line for s in server.samples[-200:] if s.active and advances(s, None)), default=0)
    hangs = [event for event in period.events_of(EventKind.HANG) if event.line > last_progress]
    if not frozen and not (hangs and (period.busy or not server.samples)):
        return None
    evidence, summary, is_stale = [], "the server reports that a step does not end", False
    if frozen:
        last = frozen[-1]
        summary = (
            f"{counted(last.active, 'request')} {'is' if last.active == 1 else 'are'} present and "
            "nothing advances"
        )
        if last.scheduled:
            evidence.append(f"{last.scheduled:,} count as running, but no token was computed")
        else:
            evidence.append(
                "none is running: the first in the queue may never fit, or may wait for a KV transfer"
            )
        if last.kv_usage is not None:
            evidence.append(f"KV usage stays at {last.kv_usage:.1%}, so no prompt is being written either")
        if server.log.is_scraped and last.time_s is None:
            evidence.append("the scrapes have no times, so one that was given twice would look the same")
        if is_stale := server.log.is_scraped and not server.log.counts_queue:
            evidence.append("these gauges keep the last step's values, so an idle server may look the same")
    if hangs:
        evidence.append(f"the server warns of a hang at {server.place(hangs[0].line)}")
    return Verdict(
        cause=Cause.ENGINE_STALLED,
        confidence=Confidence.LIKELY
        if frozen and (hangs or (len(frozen) > 1 and not is_stale))
        else Confidence.POSSIBLE,
        summary=summary,
        evidence=evidence,
        fix=FIX,
        confirm="tokens are generated again",
        samples=frozen or None,
        at=None if frozen else server.place(hangs[0].line),
        basis=None if frozen else f"{counted(len(hangs), 'warning')} seen",
    )
