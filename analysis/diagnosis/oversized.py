"""Requests that failed because the whole KV pool is smaller than one of them.

They never run, so no window of the server's load shows them. Only the clients' records do.
"""

import math
from collections import Counter
from collections.abc import Iterable

from msgspec import structs

from batchscope.analysis.causes.base import Assessment, Branch, TimeLost
from batchscope.analysis.causes.kv_advice import enlarge
from batchscope.analysis.causes.kv_pool import Pool
from batchscope.analysis.diagnosis.early_end import UNFINISHED_MARK
from batchscope.analysis.diagnosis.findings import with_notes
from batchscope.analysis.diagnosis.judge import Verdict
from batchscope.analysis.diagnosis.rank import as_finding
from batchscope.analysis.evidence.gather import Evidence, gather
from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.evidence.window import Window
from batchscope.records.finding import Cause, Confidence, Finding
from batchscope.records.iteration import EngineInfo
from batchscope.records.load import Failure, RequestRecord
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.records.server_settings import Origin, Precedence


def with_oversized(
    findings: list[Finding],
    evidence: Evidence,
    records: Iterable[RequestRecord],
    engine: EngineInfo | None,
    context_tokens: int | None,
) -> list[Finding]:
    """`context_tokens` is the longest request that the server said it takes."""
    replicas = [_of_engine(engine)] if engine else [each[0].replica for each in gather(evidence)]
    replica = max(replicas, key=lambda each: each.pool_tokens or 0, default=None)
    if not (replica and (pool_tokens := replica.pool_tokens)):
        return findings
    # No pool would serve a request that is longer than the model's context.
    most_tokens = replica.settings.max_seq_len or context_tokens or math.inf
    sizes, completed, others = Counter[int](), 0, 0
    for record in records:
        tokens = (record.asked_input_tokens or 0) + (record.asked_output_tokens or 0)
        if not record.failure:
            if (record.input_tokens or 0) + record.output_tokens > pool_tokens:
                return findings  # as under a sliding window, a request need not fit whole
            completed += 1
        elif pool_tokens < tokens <= most_tokens and record.failure is not Failure.CONNECTION:
            sizes[tokens] += 1
        else:
            others += 1
    if not sizes:
        return findings
    pool, failed, longest = Pool(Window(replica)), sizes.total(), max(sizes)
    found = Assessment(
        TimeLost(1),
        f"{failed:,} of {failed + others + completed:,} requests failed, each larger than the whole KV pool",
        [
            *filter(None, [pool.describe()]),
            f"the largest asked for {longest:,} tokens, prompt and output together",
            *[f"another {others:,} failed for other reasons"] * bool(others),
        ],
        enlarge(pool, longest),
        "those requests complete",
        Confidence.CERTAIN if engine else Confidence.LIKELY,
        basis="from the failed requests' sizes",
    )
    first = as_finding(Verdict(Cause.KV_POOL_EXHAUSTED, Branch.UNDERFILLED, found, pool.window))
    # One request is only the least that the pool must hold, so a size for the whole load stands.
    if sized := next((each for each in findings if each.cause is first.cause), None):
        first = structs.replace(sized, evidence=[first.summary, *sized.evidence])
    explained = [first.cause, Cause.HEALTHY] + [Cause.UNDETERMINED] * (not others)
    kept = [each for each in findings if each.cause not in explained]
    if findings and findings[0].cause in (Cause.HEALTHY, Cause.UNDETERMINED) and findings[0] not in kept:
        mark = UNFINISHED_MARK * findings[0].summary.endswith(UNFINISHED_MARK)
        (first,) = with_notes([structs.replace(first, summary=first.summary + mark)], findings[0].warnings)
    return sorted([first, *kept], key=lambda each: each.cause is not Cause.ENGINE_STALLED)


def _of_engine(info: EngineInfo) -> Replica:
    """It also says whether a cap sizes the pool, which its metrics do not."""
    log, memory = ServerLog(source="run.json", server=ServerKind.BATCHSCOPE), info.memory
    log.simulated = info.simulated
    stated = {
        "kv_tokens": memory.kv_blocks * info.tokens_per_block,
        "kv_blocks": memory.kv_blocks,
        "kv_blocks_uncapped": memory.kv_blocks_uncapped,
        "kv_fraction": memory.kv_fraction,
        "tokens_per_block": info.tokens_per_block,
        "max_seq_len": info.max_seq_len,
    }
    for name, value in stated.items():
        log.settings.state(name, value, Origin(log.source, Precedence.LOGGED))
    return Replica(log)
