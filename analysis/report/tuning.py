"""A tune's result as plain text."""

import textwrap
from collections.abc import Callable
from functools import partial

from batchscope.analysis.report.terminal import OVERLOADED, align, marks, percentiles, render_finding
from batchscope.analysis.servers import SERVERS
from batchscope.analysis.tuning.choice import was_lifted
from batchscope.analysis.tuning.values import describe_value, value_of
from batchscope.records.finding import Cause, Finding
from batchscope.records.load import Stats
from batchscope.records.server_log import ServerKind
from batchscope.records.tune import Grid, Outcome, Trial, Tuned, TuneResult

_OUTCOMES = {
    Outcome.DOES_NOT_FIT: "does not fit in memory",
    Outcome.REFUSED: "every request refused",
    Outcome.FAILED: "the server failed",
}
_NEEDS_NO_FIX = (Cause.HEALTHY, Cause.COMPUTE_SATURATED)


def describe_settings(settings: Tuned, knobs: list[str]) -> str:
    return ", ".join(f"{knob} {describe_value(knob, settings.given[knob])}" for knob in knobs)


def swept(grid: Grid) -> list[str]:
    return [knob for knob, values in grid.items() if len(values) > 1] or list(grid)


def render_tune(result: TuneResult, width: int) -> str:
    def wrap(text: str, indent: str = "") -> str:
        return textwrap.fill(
            text, width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
        )

    rows = trial_rows(result)
    lines = [
        f"{line}  {row[-1]}".rstrip() for line, row in zip(align([r[:-1] for r in rows]), rows, strict=True)
    ]
    parts = [wrap(result.caption), "\n".join([*lines, *(wrap(note, "  ") for note in trial_notes(result))])]
    if result.verified:
        parts.append("\n".join([f"{verified_title(result)}:", *align(verified_rows(result))]))
    parts += [wrap(effect.summary) for effect in result.knobs if effect.summary]
    if result.recommended is None:
        return "\n\n".join([*parts, wrap(result.reason)])
    parts.append(wrap(f"{describe_choice(result)}. {result.reason}"))
    if finding := remaining_limit(result):
        parts.append(f"What still binds there:\n{render_finding(finding, width)}")
    parts += ["\n  ".join([f"For {title}:", *lines]) for title, lines in titled_config(result)]
    return "\n\n".join(parts)


def describe_choice(result: TuneResult) -> str:
    if result.recommended is None:
        return "No setting is recommended"
    label = " (simulated)" * (result.simulated and not result.verified)
    return f"Recommended{label}: {describe_settings(result.recommended, list(result.grid))}"


def remaining_limit(result: TuneResult) -> Finding | None:
    chosen = next((trial for trial in result.trials if trial.settings == result.recommended), None)
    is_open = chosen and chosen.limit not in _NEEDS_NO_FIX and not was_lifted(chosen, result.grid)
    return chosen.finding if chosen and is_open else None


def titled_config(result: TuneResult) -> list[tuple[str, list[str]]]:
    return [(SERVERS[ServerKind(server)].title, lines) for server, lines in result.config.items()]


def trial_rows(result: TuneResult) -> list[list[str]]:
    """The first two are the header."""
    trials, knobs = result.trials, swept(result.grid)
    columns: list[tuple[str, str, Callable[[Trial], str]]] = [
        ("", "", lambda t: "*" * (t.settings == result.recommended) + marks(t)),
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
    return [list(row) for row in zip(*shown, ends, strict=True)]


def trial_notes(result: TuneResult) -> list[str]:
    trials, knobs, notes = result.trials, swept(result.grid), []
    if result.simulated:
        notes.append(
            "These figures are simulated" + (", from an estimated profile." if result.estimated else ".")
        )
    if any(not trial.valid for trial in trials):
        notes.append("! invalid: the generator did not deliver this load.")
    if any(trial.overloaded for trial in trials):
        notes.append(OVERLOADED)
    if any(trial.outcome is Outcome.RAN and not (trial.steady or trial.overloaded) for trial in trials):
        notes.append("Some trials are too short for a steady state: their ramp-up and drain are included.")
    first_of_kind: dict[Outcome, Trial] = {}
    for trial in trials:
        if trial.error:
            first_of_kind.setdefault(trial.outcome, trial)
    return notes + [f"At {describe_settings(t.settings, knobs)}: {t.error}" for t in first_of_kind.values()]


def verified_rows(result: TuneResult) -> list[list[str]]:
    def pair(predicted: Stats, measured: Stats) -> str:
        return (
            "-"
            if predicted.p50 is None or measured.p50 is None
            else f"{predicted.p50:,.1f} / {measured.p50:,.1f}"
        )

    knobs = swept(result.grid)
    rows = [[*knobs, "tokens/s", "error", "TTFT ms p50", "ITL ms p50"]]
    for each in result.verified:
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
    return rows


def verified_title(result: TuneResult) -> str:
    devices = (each.measured.engine.device_name for each in result.verified if each.measured.engine)
    return f"Simulated / measured on {next(devices, 'the engine')}"
