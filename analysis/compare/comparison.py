"""A comparison's result."""

import math

from msgspec import Struct

from batchscope.analysis.compare import differences, gate
from batchscope.analysis.compare.changes import METRICS, Change, Verdict, changes, readings
from batchscope.analysis.compare.like_load import is_watched
from batchscope.analysis.report.subject import Subject, Value
from batchscope.analysis.stats.amounts import amount
from batchscope.analysis.stats.curve import Load
from batchscope.records.finding import Finding
from batchscope.records.load import Level

_WAITS = {"ttft": "time to first token (TTFT)", "itl": "inter-token latency (ITL)", "latency": "latency"}


class ComparedRun(Struct, frozen=True, kw_only=True):
    name: str
    source: str  # its name by its files
    caption: str
    tool: str
    levels: list[Level]
    findings: list[Finding]
    simulated: bool


class Comparison(Struct, frozen=True, kw_only=True):
    summary: list[str]
    warnings: list[str]
    settings: dict[str, list[Value | None]]  # those that differ, with each run's value
    changes: list[Change]
    regressions: list[str] | None  # None unless a gate was asked for
    runs: list[ComparedRun]
    simulated: bool


def compare(runs: list[Subject], tolerances: gate.Tolerances | None) -> Comparison:
    baseline, *others = runs
    found = {run.name: changes(run.name, baseline, run) for run in others}
    warnings = [text for run in others for text in differences.warnings(run.name, baseline, run)]
    regressions: list[str] = []
    if tolerances is not None:
        for run in others:
            regressions += gate.regressions(baseline, run, found[run.name], tolerances)
            warnings += gate.blind_spots(run.name, found[run.name], tolerances)
    by_size = sorted(found.items(), key=lambda pair: -max(map(_size, pair[1]), default=0))
    return Comparison(
        summary=[line for name, some in by_size for line in _summarize(name, baseline, some)],
        warnings=list(dict.fromkeys(warnings)),
        settings=differences.differing_settings(runs),
        changes=[change for some in found.values() for change in some],
        regressions=None if tolerances is None else regressions,
        runs=[
            ComparedRun(
                name=run.name,
                source=run.source,
                caption=run.caption,
                tool=run.tool or "batchscope",
                levels=run.levels,
                findings=run.findings,
                simulated=run.simulated,
            )
            for run in runs
        ],
        simulated=any(run.simulated for run in runs),
    )


def describe_change(change: Change) -> str:
    share = change.change
    return "-" if share is None else f"x{1 + share:,.1f}" if share >= 1 else f"{share:+z.1%}"


def _describe_verdict(change: Change) -> str:
    is_noise = change.verdict is Verdict.WITHIN_NOISE
    return "within the noise" if is_noise else f"{change.verdict} by more than the noise"


def _highest_load(run: Subject) -> Load:
    return max(readings(run, whole_run=False))


def largest(some: list[Change]) -> Change | None:
    return max(filter(_size, some), key=_size, default=None)


def _size(change: Change) -> float:
    """A halving is as large as a doubling. New failures outweigh all, as they flatter what is left."""
    if change.verdict not in (Verdict.BETTER, Verdict.WORSE):
        return 0
    if change.metric == "failures":
        return math.inf if change.verdict is Verdict.WORSE else 0
    if METRICS[change.metric].family not in ("throughput", *_WAITS):
        return 0
    return abs(math.log(max(change.value, 1e-3) / max(change.baseline, 1e-3)))


def _tell(change: Change, baseline: str | None) -> str:
    """With no `baseline`, it follows a line that has named both runs."""
    family, _, percentile = change.metric.partition("_")
    value, before = amount(change.value), amount(change.baseline)
    what = {
        "throughput": f"gives {value} tokens/s against {before}",
        "in_flight": f"holds {value} requests against {before}",
        "failures": f"fails {value}% of the requests against {before}%",
    }.get(change.metric) or f"has a {percentile or 'mean'} {_WAITS[family]} of {value} ms against {before}"
    label = " (simulated)" if change.simulated else " (estimated)" * change.estimated
    by = f"{describe_change(change)}, which is " * (change.change is not None)
    claim = f"{change.run} {what} for {baseline}" if baseline else f"it {what}"
    return f"At {change.at}, {claim}{label}: {by}{_describe_verdict(change)}."


def _summarize(name: str, baseline: Subject, some: list[Change]) -> list[str]:
    """The largest change, then the highest load's throughput, then the largest change the other way."""
    rates = [x for x in some if x.metric == "throughput" and x.verdict is not Verdict.INVALID]
    held = [x for x in some if x.metric == "in_flight"]
    lead, top = largest(some), rates[-1] if rates else None
    contrary = largest([x for x in some if lead and x.verdict is not lead.verdict])
    told = list(dict.fromkeys(filter(None, [lead, top, contrary, *held[-1:]])))
    if not told:
        what = "no steady load" if is_watched(baseline) else "no valid level"
        return [f"{name} and {baseline.name} share {what} whose throughput could be compared."]
    lines = [_tell(told[0], baseline.name), *(_tell(change, None) for change in told[1:])]
    gain = baseline.finding.predicted_gain if baseline.finding else None
    if (
        gain
        and (rate := gain.output_tokens_per_s)
        and top
        and top.verdict is Verdict.BETTER
        and not is_watched(baseline)
        and top.at == _highest_load(baseline)
    ):
        estimate = f"Estimated for the baseline's fix: {amount(rate.low)} to {amount(rate.high)} tokens/s."
        lines.insert(told.index(top) + 1, estimate)
    for verdict in (Verdict.WORSE, Verdict.BETTER):
        said = {_subject(x) for x in told if x.verdict is verdict}
        if others := [
            x for x in dict.fromkeys(_subject(x) for x in some if x.verdict is verdict) if x not in said
        ]:
            lines.append(f"{verdict.capitalize()} at one load or more: {', '.join(others)}.")
    return lines


def _subject(change: Change) -> str:
    """A percentile's is that of its mean."""
    metric = METRICS[change.metric.partition("_p")[0]]
    return metric.title.partition(",")[0].removesuffix(" mean")
