"""What a verdict's fix should give, or what is missing to say so."""

from msgspec import structs

from batchscope.analysis import ceilings
from batchscope.analysis.gain import larger_batch, pace, shorter_steps, wording
from batchscope.analysis.period import Period
from batchscope.analysis.rules import batch_size, token_budget
from batchscope.analysis.rules.base import Verdict
from batchscope.records.finding import Cause, Prediction
from batchscope.records.load import Level

_LIMIT_THE_BATCH = (
    *ceilings.OF_THE_POOL,
    Cause.BATCH_SIZE_CAP,
    Cause.TOKEN_BUDGET_CAP,
    Cause.STATIC_BATCHING,
    Cause.FRONTEND_SERIALIZED,
    Cause.CLIENT_LIMITED,
)
_FIXABLE = (*_LIMIT_THE_BATCH, Cause.HOST_BOUND, Cause.PREFILL_INTERFERENCE)
_TIMES = "step times: a log with precise timestamps or token rates, or a table of tokens/s by clients"
_TWO_BATCHES = "step times at two batch sizes, since this server may run on a CPU: add a run with one client"


def from_log(period: Period, verdict: Verdict) -> Prediction | None:
    """None where there is no fix."""
    if verdict.cause not in _FIXABLE:
        return None
    # A limit that the rules rule out gives nothing when raised.
    idle = [
        knob.name
        for cause, knob, rule in (
            (Cause.TOKEN_BUDGET_CAP, period.dialect.max_num_tokens, token_budget),
            (Cause.BATCH_SIZE_CAP, period.dialect.max_batch_size, batch_size),
        )
        if verdict.cause not in (cause, Cause.PREFILL_INTERFERENCE) and rule.rule_out(period)
    ]
    return structs.replace(_predict(period, verdict), no_gain_from=idle)


def after_another(verdict: Verdict) -> Prediction | None:
    return wording.lacking("a run after the fix above") if verdict.cause in _FIXABLE else None


def from_clients(cause: Cause, top: Level, levels: list[Level]) -> Prediction | None:
    """For a sweep with nothing from the server."""
    if cause not in _LIMIT_THE_BATCH:
        return None
    if not top.valid and not (top.audit and top.audit.connection_limit):
        return wording.lacking("a level that the generator delivered")
    found = pace.of_level(top, min(levels, key=lambda level: level.effective_batch))
    if found is None or found.light is None:
        return wording.lacking("step times at a smaller batch: add a level with one client, streamed")
    room = larger_batch.Room.for_load(top.concurrency, top)
    room.assumptions.append("no other limit of the server binds below that")
    return larger_batch.predict(found, room, top)


def _predict(period: Period, verdict: Verdict) -> Prediction:
    if not period.samples:
        return wording.lacking(f"a look at the server under load: {period.dialect.collect}")
    if (found := pace.of_period(period)) is None:
        return wording.lacking(_TIMES)
    if verdict.cause is Cause.HOST_BOUND:
        return shorter_steps.without_host(period, verdict, found)
    if verdict.cause is Cause.PREFILL_INTERFERENCE:
        return shorter_steps.with_chunks(period, verdict, found)
    if period.dialect.runs_on_cpus and not (found.light or found.prefill):
        return wording.lacking(_TWO_BATCHES)
    demand = max(period.demand or 0, period.server.intended_clients or 0, period.typical.active)
    if demand <= period.typical.scheduled and verdict.cause is not Cause.TOKEN_BUDGET_CAP:
        return wording.lacking(
            "the number of clients, as this log does not show those who wait: give --concurrency"
        )
    room = larger_batch.room_after(period, verdict, found, demand)
    return larger_batch.predict(found, room, period.level, larger_batch.redone_share(period, verdict))
