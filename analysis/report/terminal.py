"""Levels and findings as plain text."""

import textwrap
from collections.abc import Callable, Sequence

from batchscope.analysis.report.fleet import describe_replicas
from batchscope.analysis.stats.amounts import rounded_to_total
from batchscope.records.finding import Finding, Prediction
from batchscope.records.load import Level, Stats
from batchscope.terminal import printable

_LABEL_WIDTH = 12
_MOST_SPANS = 4
_BRIEF_EVIDENCE = 2
_CANDIDATE = "candidate: "
OVERLOADED = "^ overloaded: the requests in flight kept rising, so it meets no SLO."
_LEVEL_NOTES: tuple[tuple[Callable[[Level], object], str], ...] = (
    (lambda x: not x.valid, "! invalid: the generator did not deliver this load."),
    (lambda x: x.output_tokens_estimated, "~ tokens/s are estimated: the server gave no token counts."),
    (lambda x: x.effective_batch_estimated, "~ the batch is estimated from latencies."),
    (lambda x: x.overloaded, OVERLOADED),
    (lambda x: _is_short(x), "* too short for a steady state: ramp-up and drain are included."),
    (lambda x: _is_short(x) and x.rate and x.goodput, "* so it cannot show that this rate meets the SLO."),
    (lambda x: x.unfinished, "? unfinished: the figures are of the time until its last completed request."),
    (lambda x: x.simulated, "These figures are simulated."),
)


def render_levels(levels: list[Level]) -> str:
    """Without an SLO it fits 80 columns, so that it survives a paste into a bug report."""
    return "\n".join(align(level_rows(levels)) + level_notes(levels))


def level_rows(levels: list[Level]) -> list[list[str]]:
    """The first two are the header."""
    first = levels[0]
    load = "speedup" if first.speedup else "req/s" if first.rate else "clients"
    rows = [
        ["", "", "output", "95%", "effective", "TTFT ms", "ITL ms", "latency s", "met", "good"],
        [load, "ok/failed", "tokens/s", "+-", "batch", "p50/p99", "p50/p99", "p50/p99", "SLO", "req/s"],
        *map(_level_row, levels),
    ]
    return [row if first.goodput else row[:-2] for row in rows]


def level_notes(levels: list[Level]) -> list[str]:
    return [note for holds, note in _LEVEL_NOTES if any(map(holds, levels))]


def align(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]


def marks(level: Level) -> str:
    return "!" * (not level.valid) + "^" * level.overloaded + "?" * level.unfinished


def _is_short(level: Level) -> bool:
    return bool(level.audit) and not (level.steady or level.overloaded)


def _level_row(level: Level) -> list[str]:
    ci95, goodput, rate = level.output_tokens_per_s_ci95, level.goodput, level.rate or level.speedup
    return [
        marks(level) + (f"{rate:,g}" if rate else f"{level.concurrency:,}"),
        f"{level.completed}/{level.failed}",
        f"{'~' * level.output_tokens_estimated}{level.output_tokens_per_s:,.1f}",
        "*" if _is_short(level) else "-" if ci95 is None else f"{ci95:,.0f}",
        f"{'~' * level.effective_batch_estimated}{level.effective_batch:,.1f}",
        percentiles(level.ttft_ms, ".0f"),
        percentiles(level.itl_ms, ".1f"),
        percentiles(level.latency_ms, ".2f", scale=1e-3),
        f"{goodput.share:.0%}" if goodput else "",
        f"{goodput.requests_per_s:,.2f}" if goodput else "",
    ]


def render_finding(finding: Finding, width: int, *, verbose: bool = False) -> str:
    """The cause, its fix and its gain come first, with a little of why."""
    gain, limit = finding.predicted_gain, finding.next_limit
    evidence = [each for each in finding.evidence if each not in finding.warnings]
    candidates = [each.removeprefix(_CANDIDATE) for each in evidence if each.startswith(_CANDIDATE)]
    evidence = [each for each in evidence if not each.startswith(_CANDIDATE)]
    rows: list[tuple[str, Sequence[str | None]]] = [
        ("on", [describe_replicas(finding)]),
        ("fix", [finding.fix]),
        ("run", [finding.command]),
        ("gain", _describe_gain(gain) if gain else []),
        ("evidence", evidence if verbose else evidence[:_BRIEF_EVIDENCE]),
        ("could be", candidates if verbose else [", ".join(each.partition(",")[0] for each in candidates)]),
        ("cache", [finding.prefix_cache.summary] if finding.prefix_cache else []),
        ("time", describe_breakdown(finding) if verbose or finding.card_limit else []),
        ("when", [describe_spans(finding)]),
        ("note", finding.warnings),
        (finding.confidence.value, [", at ".join(filter(None, [finding.basis, finding.at]))]),
    ]
    if verbose:
        rows += [
            ("not this", finding.ruled_out),
            ("assuming", gain.assumptions if gain else []),
            ("confirm", [finding.confirm]),
            ("next", [f"{limit.cause}: {limit.summary}" if limit else None]),
        ]
    lines = textwrap.wrap(
        printable(f"{finding.cause}: {finding.summary}"),
        width,
        subsequent_indent="  ",
        break_on_hyphens=False,
    )
    for label, items in rows:
        for index, item in enumerate(filter(None, items)):
            lead = f"  {'' if index else label}".ljust(_LABEL_WIDTH)
            # Flags and paths must survive copying, and a command must stay on one line.
            lines += (
                textwrap.wrap(
                    printable(item),
                    width,
                    initial_indent=lead,
                    subsequent_indent=" " * (_LABEL_WIDTH + 2),
                    break_long_words=False,
                    break_on_hyphens=False,
                )
                if label != "run"
                else [lead + printable(item)]
            )
    return "\n".join(lines)


def describe_breakdown(finding: Finding) -> list[str]:
    percents = {each.part.replace("usual_", "usual "): 100 * each.share for each in finding.breakdown}
    parts = [
        f"{percent:.0f}% {part}" for part, percent in rounded_to_total(percents, 100, 0).items() if percent
    ]
    reached = finding.card_limit and f"it gives {finding.card_limit.summary}"
    return [", ".join(parts) * (len(finding.breakdown) > 1), reached or ""]


def _describe_gain(gain: Prediction) -> list[str]:
    knobs = " or ".join(gain.no_gain_from)
    return [gain.summary, f"raising {knobs} instead gives nothing" * bool(knobs)]


def describe_spans(finding: Finding) -> str | None:
    if finding.time_share is None or (finding.time_share == 1 and not finding.spans[1:]):
        return None
    spans = [
        f"{span.start} to {span.end}"
        if span.start and span.end
        else f"lines {span.first_line:,} to {span.last_line:,}"
        for span in finding.spans[:_MOST_SPANS]
    ]
    if len(finding.spans) > _MOST_SPANS:
        spans.append(f"and {len(finding.spans) - _MOST_SPANS:,} more")
    whose = "the worst one's" if finding.replicas[1:] else "the"
    return f"{finding.time_share:.0%} of {whose} busy time: {'; '.join(spans)}"


def percentiles(stats: Stats, form: str, scale: float = 1.0) -> str:
    if stats.p50 is None or stats.p99 is None:
        return "-" if stats.mean is None else f"mean {stats.mean * scale:{form}}"
    return f"{stats.p50 * scale:{form}}/{stats.p99 * scale:{form}}"
