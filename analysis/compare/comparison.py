"""A comparison's result."""

from msgspec import Struct

from batchscope.analysis.compare import differences, gate
from batchscope.analysis.compare.changes import METRICS, Change, Verdict, changes, readings
from batchscope.analysis.compare.like_load import is_watched
from batchscope.analysis.report.subject import Subject, Value
from batchscope.analysis.stats.amounts import amount
from batchscope.analysis.stats.curve import Load
from batchscope.records.finding import Finding
from batchscope.records.load import Level


class ComparedRun(Struct, frozen=True, kw_only=True):
    name: str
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
    return Comparison(
        summary=[line for name, some in found.items() for line in _summarize(name, baseline, some)],
        warnings=list(dict.fromkeys(warnings)),
        settings=differences.differing_settings(runs),
        changes=[change for some in found.values() for change in some],
        regressions=None if tolerances is None else regressions,
        runs=[
            ComparedRun(
                name=run.name,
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


def _summarize(name: str, baseline: Subject, some: list[Change]) -> list[str]:
    rates = [x for x in some if x.metric == "throughput" and x.verdict is not Verdict.INVALID]
    held = [
        f"At {x.at}, {name} holds {amount(x.value)} requests against {amount(x.baseline)} for "
        f"{baseline.name}: {describe_change(x)}, which is {_describe_verdict(x)}."
        for x in some
        if x.metric == "in_flight"
    ][-1:]
    if not rates:
        what = "no steady load" if is_watched(baseline) else "no valid level"
        return held or [f"{name} and {baseline.name} share {what} whose throughput could be compared."]
    top = rates[-1]
    label = " (simulated)" if top.simulated else " (estimated)" * top.estimated
    lines = [
        f"At {top.at}, {name} gives {amount(top.value)} tokens/s against {amount(top.baseline)} for "
        f"{baseline.name}{label}: {describe_change(top)}, which is {_describe_verdict(top)}."
    ]
    lines = held + lines if top.verdict is Verdict.WITHIN_NOISE else lines + held
    gain = baseline.finding.predicted_gain if baseline.finding else None
    if (
        gain
        and (rate := gain.output_tokens_per_s)
        and top.verdict is Verdict.BETTER
        and not is_watched(baseline)
        and top.at == _highest_load(baseline)
    ):
        lines.append(
            f"Estimated for the fix of {baseline.name}: {amount(rate.low)} to {amount(rate.high)} tokens/s."
        )
    for verdict in (Verdict.WORSE, Verdict.BETTER):
        moved = (
            METRICS[x.metric].title.partition(",")[0] for x in some if x.verdict is verdict and x is not top
        )
        if titles := ", ".join(dict.fromkeys(moved)):
            lines.append(f"{verdict.capitalize()} in {name}, at one load or more: {titles}.")
    return lines
