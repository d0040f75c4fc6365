"""A sweep that ended early must not be taken for a whole one."""

from collections import Counter
from collections.abc import Iterable

from msgspec import structs

from batchscope.records.finding import Cause, Confidence, Finding
from batchscope.records.load import RequestRecord, are_failing


def with_early_end(
    findings: list[Finding], finished: int, unfinished: Iterable[RequestRecord]
) -> list[Finding]:
    """`finished` counts the levels that the findings are of, and `unfinished` has the next one's requests."""
    outcomes = Counter(record.failure for record in unfinished)
    completed = outcomes.pop(None, 0)
    failed, place, first = outcomes.total(), f"the sweep ended in its level {finished + 1}", findings[0]
    if not are_failing(failed, completed):
        note = f"{place}, or still runs: that level has {completed + failed:,} requests and no figures"
        marked = structs.replace(
            first, summary=f"{first.summary} (unfinished sweep)", evidence=[*first.evidence, note]
        )
        return [marked, *findings[1:]]
    ended = Finding(
        cause=Cause.UNDETERMINED,
        confidence=Confidence.POSSIBLE,
        summary=f"{place}, where {failed:,} of {failed + completed:,} requests failed"
        + " (simulated)" * first.simulated,
        basis="the requests of that level",
        evidence=[f"{kind}: {count:,}" for kind, count in outcomes.items()],
        fix="read the errors in the run folder's requests.jsonl, and the end of the server's log",
        simulated=first.simulated,
    )
    faults = [ended, *(each for each in findings if each.cause is not Cause.HEALTHY)]
    return sorted(faults, key=lambda finding: finding.cause is not Cause.ENGINE_STALLED)
