"""Choose among trials."""

import math
from dataclasses import dataclass

from batchscope.records.choices import Policy
from batchscope.records.finding import Cause
from batchscope.records.tune import Grid, Outcome, Trial

_SIMULATED_TIE, _MEASURED_TIE = 0.01, 0.02  # of the best throughput
_LATENCY_TIE = 0.05
_LIFTED_BY = {
    Cause.TOKEN_BUDGET_CAP: ("max_num_tokens",),
    Cause.BATCH_SIZE_CAP: ("max_batch_size",),
    Cause.KV_POOL_EXHAUSTED: ("max_kv_tokens", "kv_fraction"),
}


@dataclass(frozen=True)
class Choice:
    trial: Trial | None  # the one to recommend or, failing that, the nearest
    is_recommended: bool
    reason: str


def tie_margin(trial: Trial) -> float:
    return _SIMULATED_TIE if trial.simulated else _MEASURED_TIE


def is_open_loop(trial: Trial) -> bool:
    return bool(trial.rate or trial.speedup)


def was_lifted(trial: Trial, grid: Grid) -> bool:
    """Whether other trials have tried its finding's fix, and so know better than the finding."""
    if trial.limit is Cause.PREFILL_INTERFERENCE:
        return trial.settings.max_num_tokens in grid.get("max_num_tokens", [])[1:]
    knobs = _LIFTED_BY.get(trial.limit, ()) if trial.limit else ()
    return any(getattr(trial.settings, knob) in grid.get(knob, [])[:-1] for knob in knobs)


def recommend(trials: list[Trial], slo: str | None) -> Choice:
    ran = [trial for trial in trials if trial.outcome is Outcome.RAN]
    if not ran:
        return Choice(None, False, "No trial ran.")
    if not (usable := _usable(ran)):
        return Choice(None, False, "The generator delivered no trial's load.")
    meeting = [trial for trial in usable if not trial.goodput or trial.goodput.meets_slo]
    if not meeting:
        nearest = max(usable, key=_nearness)
        share = _nearness(nearest)[0]
        why = f"at best {share:.0%} of the requests do. Lower the load, or widen the SLO or the lists"
        if all(trial.overloaded for trial in usable):
            why = "each is overloaded at this rate. Lower the load, or widen the lists"
        elif nearest.rate and not (nearest.steady or nearest.overloaded):
            why = "the best is too short to show a steady state. Give more --requests or --duration"
        return Choice(nearest, False, f"No trial meets the SLO {slo}: {why}.")
    meeting = [trial for trial in meeting if not trial.overloaded] or meeting
    best = max(meeting, key=lambda trial: trial.output_tokens_per_s)
    least = (1 - tie_margin(best)) * best.output_tokens_per_s
    tied = [trial for trial in meeting if trial.output_tokens_per_s >= least or (trial.rate and trial.steady)]
    within = f" within the SLO {slo}" if slo else ""
    reason = f"It has the highest throughput{within}"
    overloaded = " Every trial is overloaded: no setting here serves this rate." * best.overloaded
    if len(tied) > 1:
        reason = f"{len(tied)} trials come within {tie_margin(best):.0%} of the highest throughput{within}"
        if all(trial.rate and trial.steady for trial in tied):
            reason = f"{len(tied)} trials serve the whole rate{within}"
        # Arrivals set an open loop's throughput, so there a faster server shows in its latency.
        quickest = min(trial.latency_ms.mean or 0 for trial in tied) if is_open_loop(best) else math.inf
        quick = [trial for trial in tied if (trial.latency_ms.mean or 0) <= (1 + _LATENCY_TIE) * quickest]
        among = f" of those within {_LATENCY_TIE:.0%} of the least mean latency" * (len(quick) < len(tied))
        tied, reason = quick, f"{reason}, and it has the smallest settings{among}"
    left_out = " Trials with more failed requests, or an undelivered load, are left out." * (
        len(usable) < len(ran)
    )
    return Choice(min(tied, key=_size), True, f"{reason}.{left_out}{overloaded}")


def shortlist(trials: list[Trial], slo: str | None, count: int) -> list[Trial]:
    """The choice, and then the fastest of the others, those that meet the SLO first."""
    first = recommend(trials, slo).trial
    others = [t for t in _usable([t for t in trials if t.outcome is Outcome.RAN]) if t is not first]
    others.sort(key=lambda t: (bool(t.goodput and not t.goodput.meets_slo), -t.output_tokens_per_s))
    return [first, *others][:count] if first else []


def _usable(ran: list[Trial]) -> list[Trial]:
    """A setting that refuses the long requests would look fast."""
    valid = [trial for trial in ran if trial.valid and trial.output_tokens_per_s]
    shares = [trial.failed / (trial.failed + trial.completed) for trial in valid]
    return [trial for trial, share in zip(valid, shares, strict=True) if share <= 1.1 * min(shares)]


def _nearness(trial: Trial) -> tuple[float, float]:
    return trial.goodput.share if trial.goodput else 0.0, trial.output_tokens_per_s


def _size(trial: Trial) -> tuple[float, ...]:
    settings = trial.settings
    numbers = settings.max_num_tokens, settings.max_batch_size, settings.max_kv_tokens, settings.kv_fraction
    return (
        *(number or math.inf for number in numbers),
        list(Policy).index(settings.policy or next(iter(Policy))),
        *(value for value in settings.values.values() if not isinstance(value, str)),
    )
