"""undetermined: the evidence cannot tell. Each verdict names the candidates, and what to collect."""

from batchscope.analysis.period import Period
from batchscope.analysis.rules.base import Verdict, scheduled_of_active
from batchscope.analysis.servers import Dialect
from batchscope.records.finding import Cause, Confidence
from batchscope.records.load import Level
from batchscope.records.server_log import Sample


def verdict(summary: str, evidence: list[str], collect: str) -> Verdict:
    return Verdict(
        cause=Cause.UNDETERMINED,
        confidence=Confidence.POSSIBLE,
        summary=summary,
        evidence=evidence,
        fix=collect,
    )


def unexplained_wait(period: Period, sample: Sample) -> Verdict:
    settings, dialect, peak = period.settings, period.dialect, period.pool_peak
    if not sample.scheduled:
        candidates = ["a stalled engine", "a request that is larger than the KV pool"]
    elif peak:
        candidates = [
            f"KV blocks reserved for a generous max_tokens (only {peak.used:,} of {peak.total:,} are written)"
        ]
    else:
        candidates = ["the KV pool, whose use the log does not give"]
    if sample.scheduled and not (settings.max_num_tokens and settings.chunked_prefill):
        candidates.append(f"a prompt too long for what is left of {dialect.max_num_tokens.name}")
    if sample.scheduled and settings.policy is None and not period.mixes_prefill_and_decode:
        candidates.append("static batching")
    collect = (
        "compare the requests' max_tokens with the lengths that they really generate, and their prompts' "
        f"lengths with {dialect.max_num_tokens.name}"
    )
    return verdict(
        f"{scheduled_of_active(sample)}, and the log does not show why",
        [f"candidate: {candidate}" for candidate in candidates],
        collect if period.is_long and sample.scheduled else f"{dialect.collect}; {collect}",
    )


def upstream(present: float, concurrency: int) -> Verdict:
    return verdict(
        f"on average only {present:,.0f} of {concurrency:,} clients had a request in the engine",
        [
            "candidate: the load generator cannot keep up",
            "candidate: the server's front end, before the engine",
        ],
        "watch the CPU use of the load generator and of the front end during the level; give each a core",
    )


def flat_without_waiting(step_times: str | None) -> Verdict:
    summary = "throughput is flat although requests do not wait in the engine"
    if step_times:
        return verdict(
            summary,
            [
                step_times,
                "candidate: noise in short levels",
                "candidate: the client's or the front end's CPU",
            ],
            "sweep again with more --requests, on a machine that runs nothing else",
        )
    return verdict(
        summary,
        ["candidate: the device is full", "candidate: the host's CPU sets the step time"],
        "add a level of 1 client to the sweep, so that light steps can be compared with loaded ones",
    )


def idle(dialect: Dialect) -> Verdict:
    return verdict("the log shows no active request", ["an idle server shows no limit"], dialect.collect)


def pipelined() -> Verdict:
    return verdict(
        "the engine runs several micro-batches, and each line shows only one",
        ["requests in the other micro-batches cannot be told from waiting ones"],
        "add up the scheduled requests of consecutive lines, one for each micro-batch, and compare the sum "
        "with the active count; or log the server without pipeline parallelism",
    )


def failing(level: Level) -> Verdict:
    sent = level.failed + level.completed
    return verdict(
        f"{level.failed:,} of {sent:,} requests failed at {level.concurrency:,} clients",
        [f"{kind}: {count:,}" for kind, count in level.failures.items()],
        "read the errors in the run folder's requests.jsonl; the curve means little until they are gone",
    )
