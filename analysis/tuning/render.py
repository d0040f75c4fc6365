"""A tune's result as plain text."""

import textwrap
from collections.abc import Callable
from functools import partial

from batchscope.analysis.render import align, percentiles, render_finding
from batchscope.analysis.servers import DIALECTS
from batchscope.records.finding import Cause
from batchscope.records.load import Stats
from batchscope.records.server_log import ServerKind
from batchscope.records.tune import Grid, Outcome, Trial, Tuned, TuneResult, Verified

_OUTCOMES = {
    Outcome.DOES_NOT_FIT: "does not fit in memory",
    Outcome.REFUSED: "every request refused",
    Outcome.FAILED: "the server failed",
}
_NEEDS_NO_FIX = (Cause.HEALTHY, Cause.COMPUTE_SATURATED)


def describe_value(value: object) -> str:
    return "no cap" if value == 0 else f"{value:,}" if isinstance(value, int) else str(value)


def value_of(knob: str, trial: Trial) -> str:
    return describe_value(getattr(trial.settings, knob))


def describe_settings(settings: Tuned, knobs: list[str]) -> str:
    return ", ".join(f"{knob} {describe_value(getattr(settings, knob))}" for knob in knobs)


def swept(grid: Grid) -> list[str]:
    return [knob for knob, values in grid.items() if len(values) > 1] or list(grid)


def render_tune(result: TuneResult, width: int) -> str:
    def wrap(text: str, indent: str = "") -> str:
        return textwrap.fill(
            text, width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
        )

    knobs = swept(result.grid)
    parts = [
        wrap(result.caption),
        "\n".join([_table(result, knobs), *(wrap(n, "  ") for n in _notes(result, knobs))]),
    ]
    if result.verified:
        parts.append(_verified_table(result.verified, knobs))
    parts += [wrap(effect.summary) for effect in result.knobs if effect.summary]
    if result.recommended is None:
        return "\n\n".join([*parts, wrap(result.reason)])
    label = " (simulated)" * (result.simulated and not result.verified)
    parts.append(
        wrap(
            f"Recommended{label}: {describe_settings(result.recommended, list(result.grid))}. {result.reason}"
        )
    )
    finding = next(trial.finding for trial in result.trials if trial.settings == result.recommended)
    if finding and finding.cause not in _NEEDS_NO_FIX:
        parts.append(f"What still binds there:\n{render_finding(finding, width)}")
    for server, lines in result.config.items():
        parts.append("\n  ".join([f"For {DIALECTS[ServerKind(server)].title}:", *lines]))
    return "\n\n".join(parts)


def _table(result: TuneResult, knobs: list[str]) -> str:
    trials = result.trials
    columns: list[tuple[str, str, Callable[[Trial], str]]] = [
        ("", "", lambda t: "*" * (t.settings == result.recommended) + "!" * (not t.valid)),
        *(("", knob, partial(value_of, knob)) for knob in knobs),
        ("output", "tokens/s", lambda t: f"{t.output_tokens_per_s:,.0f}"),
        ("estimated", "range", lambda t: "-".join(f"{x:,.0f}" for x in t.output_tokens_per_s_range or ())),
        ("", "batch", lambda t: f"{t.effective_batch:,.0f}"),
        ("TTFT ms", "p50/p99", lambda t: percentiles(t.ttft_ms, ".0f")),
        ("ITL ms", "p50/p99", lambda t: percentiles(t.itl_ms, ".1f")),
        ("KV pool", "tokens", lambda t: f"{t.kv_tokens:,}" if t.kv_tokens else ""),
        ("", "failed", lambda t: f"{t.failed:,}" if t.failed else ""),
        ("met", "SLO", lambda t: f"{t.goodput.share:.0%}" if t.goodput else ""),
    ]
    named = 1 + len(knobs)
    cells = [
        [cell(trial) if index < named or trial.outcome is Outcome.RAN else "" for trial in trials]
        for index, (_, _, cell) in enumerate(columns)
    ]
    shown = [
        [top, name, *column] for (top, name, _), column in zip(columns, cells, strict=True) if any(column)
    ]
    ends = ["", "limit", *(_OUTCOMES.get(trial.outcome) or str(trial.limit) for trial in trials)]
    lines = align([list(row) for row in zip(*shown, strict=True)])
    return "\n".join(f"{line}  {end}".rstrip() for line, end in zip(lines, ends, strict=True))


def _notes(result: TuneResult, knobs: list[str]) -> list[str]:
    trials, notes = result.trials, []
    if result.simulated:
        notes.append(
            "These figures are simulated" + (", from an estimated profile." if result.estimated else ".")
        )
    if any(not trial.valid for trial in trials):
        notes.append("! invalid: the generator did not deliver this load.")
    if any(trial.outcome is Outcome.RAN and not trial.steady for trial in trials):
        notes.append("Some trials are too short for a steady state: their ramp-up and drain are included.")
    first_of_kind: dict[Outcome, Trial] = {}
    for trial in trials:
        if trial.error:
            first_of_kind.setdefault(trial.outcome, trial)
    return notes + [f"At {describe_settings(t.settings, knobs)}: {t.error}" for t in first_of_kind.values()]


def _verified_table(verified: list[Verified], knobs: list[str]) -> str:
    def pair(predicted: Stats, measured: Stats) -> str:
        return (
            "-"
            if predicted.p50 is None or measured.p50 is None
            else f"{predicted.p50:,.1f} / {measured.p50:,.1f}"
        )

    rows = [[*knobs, "tokens/s", "error", "TTFT ms p50", "ITL ms p50"]]
    for each in verified:
        predicted, measured = each.predicted, each.measured
        rows.append(
            [
                *(value_of(knob, predicted) for knob in knobs),
                f"{predicted.output_tokens_per_s:,.0f} / {measured.output_tokens_per_s:,.0f}",
                _OUTCOMES.get(measured.outcome) or f"{each.throughput_error:+.1%}",
                pair(predicted.ttft_ms, measured.ttft_ms),
                pair(predicted.itl_ms, measured.itl_ms),
            ]
        )
    device = next(
        (each.measured.engine.device_name for each in verified if each.measured.engine), "the engine"
    )
    return "\n".join([f"Simulated / measured on {device}:", *align(rows)])
