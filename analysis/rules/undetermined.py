"""undetermined: the evidence cannot tell. Each verdict names the candidates, and what to collect."""

from batchscope.analysis.period import Period, typical
from batchscope.analysis.rules.base import Verdict, scheduled_of_active
from batchscope.records.finding import Cause, Confidence
from batchscope.records.load import Level
from batchscope.records.server_log import EventKind, Role, Sample

_LONG_QUEUE_SHARE = 0.3  # of a request's time


def verdict(summary: str, evidence: list[str], collect: str, candidates: list[str] | None = None) -> Verdict:
    return Verdict(
        cause=Cause.UNDETERMINED,
        confidence=Confidence.POSSIBLE,
        summary=summary,
        evidence=evidence + [f"candidate: {candidate}" for candidate in candidates or []],
        fix=collect,
    )


def _candidates(period: Period) -> list[str]:
    """The limits on admission that the evidence leaves open."""
    settings, dialect = period.settings, period.dialect
    candidates = []
    if settings.max_batch_size is None or not period.samples:
        candidates.append(f"batch_size_cap, set by {dialect.max_batch_size.name}")
    if period.pool.peak is None:
        candidates.append("kv_pool_exhausted, as the pool's use is not given")
    elif period.server.reserves:
        candidates.append(f"kv_over_reserved, if clients send a generous {dialect.output_field} or none")
    else:
        candidates.append(
            "kv_pool_exhausted, if the first in the queue has a far longer prompt than the others"
        )
    if not (settings.max_num_tokens and settings.chunked_prefill and period.has_steps):
        candidates.append(f"token_budget_cap, if prompts are long beside {dialect.max_num_tokens.name}")
    if (
        dialect.in_flight
        and settings.policy is None
        and period.has_steps
        and not period.server.mixes_prefill_and_decode
    ):
        candidates.append("static_batching")
    return candidates


def unexplained_wait(period: Period, samples: list[Sample]) -> Verdict:
    sample = typical(samples)
    others = ["a wait for something else: an adapter's slot, a grammar, an encoder or a KV transfer"]
    candidates = (
        _candidates(period) + others
        if sample.scheduled
        else ["engine_stalled", "a request larger than the KV pool"]
    )
    found = verdict(
        f"{scheduled_of_active(sample)}, and the evidence does not show why",
        [],
        period.dialect.collect,
        candidates,
    )
    found.samples = samples
    return found


def no_queue_shown(period: Period) -> Verdict:
    summary = f"{scheduled_of_active(period.typical)}, but this source does not show whether others waited"
    collect = f"say how many clients there were with --concurrency, or {period.dialect.collect}"
    return verdict(summary, [], collect, ["healthy, if no more were sent", *_candidates(period)])


def long_queue(period: Period) -> Verdict | None:
    """Requests' own times show a wait, and nothing shows what for."""
    for stage in period.server.log.stages.values():
        if stage.role is not Role.ENGINE or not stage.queue_s:
            continue
        if stage.queue_s >= (_LONG_QUEUE_SHARE * stage.total_s if stage.total_s else 1):
            share = (
                f"{stage.queue_s / stage.total_s:.0%} of their time"
                if stage.total_s
                else f"{stage.queue_s:,.0f} s"
            )
            found = verdict(
                f"requests waited {share} in {stage.name}, and nothing shows why",
                [],
                period.dialect.collect,
                _candidates(period),
            )
            found.at, found.basis = period.server.place(stage.line), "from requests' times"
            return found
    return None


def crashed(period: Period) -> Verdict | None:
    if not (crashes := period.events_of(EventKind.CRASH)):
        return None
    found = verdict(
        "the engine crashed, and no limit on batching showed before that",
        [],
        "read the first error above that line; if memory ran out, give the KV pool a smaller share of it",
    )
    found.at, found.basis = period.server.place(crashes[0].line), "the server reports a fatal error"
    return found


def no_load(period: Period) -> Verdict:
    log, dialect = period.server.log, period.dialect
    if log.samples and period.server.num_micro_batches > 1 and not period.server.samples:
        reason = "requests in the other micro-batches cannot be told from waiting ones"
        return verdict("the lines do not show all of the pipeline's micro-batches", [reason], dialect.collect)
    if log.samples:
        collect = "collect the same again while the server is under load"
        return verdict("no request was active", ["an idle server shows no limit"], collect)
    seen = "the engine's batch is not shown" if log.is_observed else "settings alone show nothing amiss"
    return verdict(seen, [], dialect.collect, ["healthy", *_candidates(period)])


def upstream(present: float, concurrency: int) -> Verdict:
    return verdict(
        f"on average only {present:,.0f} of {concurrency:,} clients had a request in the engine",
        [],
        "watch the CPU use of the load generator and of the front end during the level; give each a core",
        ["client_limited, if the load generator cannot keep up", "frontend_serialized"],
    )


def flat_without_waiting(step_times: str | None) -> Verdict:
    summary = "throughput is flat although requests do not wait in the engine"
    if step_times:
        collect = "sweep again with more --requests, on a machine that runs nothing else"
        return verdict(
            summary, [step_times], collect, ["noise in short levels", "the client's or the front end's CPU"]
        )
    collect = "log a level of 1 client too, so that light steps can be compared with loaded ones"
    return verdict(summary, [], collect, ["compute_saturated", "host_bound"])


def overloaded(level: Level) -> Verdict:
    return verdict(
        f"the requests in flight kept rising at {level.rate:g} a second, and no limit was seen to bind",
        [],
        "sweep it as a closed loop too, with --concurrency, to see which limit the backlog meets",
        ["compute_saturated", "a limit that a larger backlog would reach"],
    )


def failing(level: Level, tool: str | None) -> Verdict:
    sent = level.failed + level.completed
    where = f"{tool}'s output" if tool else "the run folder's requests.jsonl"
    return verdict(
        f"{level.failed:,} of {sent:,} requests failed at {level.concurrency:,} clients",
        [f"{kind}: {count:,}" for kind, count in level.failures.items()],
        f"read the errors in {where}; the curve means little until they are gone",
    )
