"""Whether the generator delivered a level's load."""

from msgspec import structs

from batchscope.analysis.stats.tally import Columns
from batchscope.records.load import Audit, Level, Plan, Stats

_DELIVERED_SHARE = 0.9
_BUSY_CORE = 0.75
_DISTORTING_SHARE = 0.1
_HARMLESS_LAG_MS = 2
_LATE_SHARE = 0.1  # of a request's latency, and of the requests
_LEAST_LATE_MS = 20


def is_distorted(audit: Audit, ttft: Stats, latency: Stats) -> bool:
    """Whether the loop's lag is a fair part of the shortest time that was measured."""
    return audit.mean_lag_ms > max(_HARMLESS_LAG_MS, _DISTORTING_SHARE * (ttft.mean or latency.mean or 0))


def wants_processes(level: Level, max_connections: int | None) -> bool:
    """Whether it is invalid for want of what each process has its own of: a core, or open files."""
    audit = level.audit
    return bool(
        audit
        and audit.problems
        and (audit.cpu_cores >= _BUSY_CORE or (audit.connection_limit and not max_connections))
    )


def judge_delivery(
    plan: Plan, audit: Audit, counted: Columns, in_flight: float, thinking: float, ttft: Stats, latency: Stats
) -> Audit:
    problems, late_share = [], None
    # A reply that waits to be read has left the server, and the next request has not yet come.
    delivered = in_flight * max(0.0, 1 - audit.mean_lag_ms / latency.mean) if latency.mean else in_flight
    if plan.concurrency:
        # A client pauses after a quick failure, and failures are reported in their own right.
        is_served = counted.done.mean() >= _DELIVERED_SHARE
        wanted = plan.concurrency - thinking
        if is_served and delivered < min(_DELIVERED_SHARE * wanted, wanted - 0.5):
            problems.append(f"only {delivered:,.1f} of {wanted:,.0f} requests were in flight")
    else:
        late_ms = max(_LEAST_LATE_MS, _LATE_SHARE * (latency.p50 or 0))
        late_share = round(float(((counted.sent_s - counted.start_s) * 1e3 > late_ms).mean()), 4)
        if late_share > _LATE_SHARE:
            problems.append(f"{late_share:.0%} of the requests left over {late_ms:,.0f} ms late")
    if problems and audit.connection_limit:
        limit = f"; the limit on open files is {audit.open_files_limit:,}" if audit.open_files_limit else ""
        problems.append(f"a process could hold {audit.connection_limit:,} connections{limit}")
    if audit.cpu_cores >= _BUSY_CORE and (problems or is_distorted(audit, ttft, latency)):
        problems.append(f"the generator used {audit.cpu_cores:.0%} of a core")
    if problems and audit.mean_lag_ms > _HARMLESS_LAG_MS:
        problems.append(f"its event loop ran {audit.mean_lag_ms:,.1f} ms late on average")
    if audit.lost_workers:
        problems.append(
            f"{audit.lost_workers:,} of {audit.workers:,} workers were lost, with their last records"
        )
    return structs.replace(
        audit, delivered_concurrency=round(delivered, 2), late_share=late_share, problems=problems
    )
