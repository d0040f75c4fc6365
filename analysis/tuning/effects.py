"""What each swept setting does, on either side of the chosen trial."""

from batchscope.analysis.tuning.choice import is_open_loop, tie_margin, was_lifted
from batchscope.analysis.tuning.values import value_of
from batchscope.records.finding import Cause
from batchscope.records.tune import Grid, KnobEffect, Outcome, Trial, Tuned

_FLAT = 0.03  # of the throughput
_NOTABLY = 1.25  # times the latency, or the pool


def knob_effects(trials: list[Trial], chosen: Trial, grid: Grid) -> list[KnobEffect]:
    by_settings = {trial.settings: trial for trial in trials}
    return [
        _effect(
            knob,
            [by_settings[Tuned.of(chosen.settings.given | {knob: value})] for value in values],
            chosen,
            grid,
        )
        for knob, values in grid.items()
        if len(values) > 1
    ]


def _effect(knob: str, line: list[Trial], chosen: Trial, grid: Grid) -> KnobEffect:
    """`line` is the trials that differ from the chosen one in this knob alone, by its rising value."""
    ran = [trial for trial in line if trial.outcome is Outcome.RAN and trial.valid]
    rates = [trial.output_tokens_per_s for trial in ran]
    is_flat = len(ran) > 1 and min(rates) >= (1 - _FLAT) * max(rates)
    sentences = []
    if is_flat:
        span = f"from {value_of(knob, ran[0])} to {value_of(knob, ran[-1])}"
        sentences.append(
            f"{knob} is not the limit: {span}, throughput varies by {1 - min(rates) / max(rates):.1%}. "
            + _what_binds(chosen, grid)
        )
    at, is_ordered = line.index(chosen), not isinstance(grid[knob][0], str)
    if not is_ordered:
        name = f"{knob} " * (knob != "policy")
        sides = [(f"With {name}{value_of(knob, trial)}", [trial]) for trial in line if trial is not chosen]
    else:
        sides = [("", line[:at][::-1]), ("", line[at + 1 :])]
    for lead, outwards in sides:
        sentences += _side(knob, lead, outwards, chosen, is_flat=is_flat)
    if is_ordered and not is_flat and len(ran) > 1:
        sentences += _open_ends(knob, line, chosen)
    return KnobEffect(knob=knob, is_limit=len(ran) > 1 and not is_flat, summary=" ".join(sentences))


def _side(knob: str, lead: str, outwards: list[Trial], chosen: Trial, *, is_flat: bool) -> list[str]:
    sentences = []
    if ran := [trial for trial in outwards if trial.outcome is Outcome.RAN and trial.valid]:
        far = ran[-1]
        changes = _changes(far, chosen)
        share = far.output_tokens_per_s / chosen.output_tokens_per_s
        if abs(share - 1) > _FLAT:
            limit = f" ({far.limit})" if far.limit not in (chosen.limit, Cause.UNDETERMINED) else ""
            changes.insert(0, f"throughput is {share:.0%} of that at {value_of(knob, chosen)}{limit}")
        elif not is_flat:
            changes.insert(0, f"throughput is about that at {value_of(knob, chosen)}")
        if changes:
            sentences.append(f"{lead or f'At {knob} {value_of(knob, far)}'}, {'; '.join(changes)}.")
    for outcome, words in (
        (Outcome.DOES_NOT_FIT, "does not fit in memory"),
        (Outcome.REFUSED, "serves no request"),
    ):
        if first := next((trial for trial in outwards if trial.outcome is outcome), None):
            sentences.append(f"{knob} {value_of(knob, first)} {words}.")
    return sentences


def _changes(other: Trial, chosen: Trial) -> list[str]:
    figures = (
        ("the KV pool holds", "tokens", other.kv_tokens, chosen.kv_tokens),
        ("median TTFT is", "ms", other.ttft_ms.p50, chosen.ttft_ms.p50),
        ("ITL's p99 is", "ms", other.itl_ms.p99, chosen.itl_ms.p99),
    )
    changes = [
        f"{words} {value:,.0f} {unit}, not {usual:,.0f}"
        for words, unit, value, usual in figures
        if value and usual and max(value / usual, usual / value) >= _NOTABLY
    ]
    return changes + [f"{other.failed:,} requests fail"] * (other.failed > chosen.failed)


def _open_ends(knob: str, line: list[Trial], chosen: Trial) -> list[str]:
    # A cap that nothing reaches is as good as none. A budget also shapes the steps below it.
    is_slack = knob != "max_num_tokens" and chosen.limit in (Cause.HEALTHY, Cause.COMPUTE_SATURATED)
    is_uncapped = (knob == "max_kv_tokens" and not chosen.settings.max_kv_tokens) or (
        is_slack and chosen is line[-1]
    )
    for end, inner, further in ((line[-1], line[-2], "larger"), (line[0], line[1], "smaller")):
        gains = inner.output_tokens_per_s < (1 - tie_margin(end)) * end.output_tokens_per_s
        if end is chosen and gains and inner.outcome is Outcome.RAN and not is_uncapped:
            return [f"The best value is at the end of the list: try {further} ones too."]
    return []


def _what_binds(chosen: Trial, grid: Grid) -> str:
    finding = chosen.finding
    if finding is None or finding.cause is Cause.UNDETERMINED:
        return "The evidence does not show what is."
    if finding.cause is Cause.HEALTHY:
        load = "The arrivals set" if is_open_loop(chosen) else "The number of clients sets"
        return f"{load} the throughput."
    if was_lifted(chosen, grid):
        return f"The trial shows {finding.cause}, but those that lift it are no faster."
    return f"What binds is {finding.cause}" + (f": change {finding.knob}." if finding.knob else ".")
