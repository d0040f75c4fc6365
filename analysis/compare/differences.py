"""Which settings differ between runs, and what makes a comparison of them unfair."""

from collections.abc import Iterator

from batchscope.analysis.compare.changes import both_readings
from batchscope.analysis.compare.like_load import is_watched, prompt_ratio
from batchscope.analysis.report.settings import CHOSEN, describe
from batchscope.analysis.report.subject import Subject, Value
from batchscope.analysis.stats.curve import load_of
from batchscope.records.load import Level

_WORKLOAD = (
    "dataset",
    "prefix_tokens",
    "prefixes",
    "turns",
    "think_time",
    "reuse_prompts",
    "arrivals",
    "stream",
)
_BY_SERVER = ("model", "extra_body")
_STATED_LENGTHS = ("isl", "osl")
_OTHER_LENGTH, _OTHER_MIX = 1.1, 1.3


def differing_settings(runs: list[Subject]) -> dict[str, list[Value | None]]:
    """A setting that is known of only some runs is not known to differ, unless each one's launch was seen."""
    every = [run.server_settings | run.load_settings | _fleet_size(run) for run in runs]
    columns = {name: [each.get(name) for each in every] for settings in every for name in settings}
    is_whole = all(run.requests for run in runs)  # our own runs state all of their load
    for name in {name for run in runs for name in run.load_settings} if is_whole else ():
        columns[name] = ["none" if value is None else value for value in columns[name]]
    if all(any(log.settings.launched for log in run.logs) for run in runs):
        for name in columns.keys() & CHOSEN:
            columns[name] = ["default" if value is None else value for value in columns[name]]
    return {name: values for name, values in columns.items() if len(set(values) - {None}) > 1}


def _fleet_size(run: Subject) -> dict[str, Value]:
    return {"replicas seen": count} if (count := len(run.overview.replicas)) else {}


def unlike_loads(baseline: Subject, other: Subject, *, any_server: bool = False) -> list[str]:
    """`any_server` leaves out what may differ because the server does."""
    # Other tools' lengths are means, which are checked apart with room for chance.
    keys = (
        _WORKLOAD + _STATED_LENGTHS * (not baseline.tool and not other.tool) + _BY_SERVER * (not any_server)
    )
    differing = {key: x for key, x in differing_settings([baseline, other]).items() if key in keys}
    edited = []
    if baseline.dataset_digest and other.dataset_digest:  # which say more than the names do
        differing.pop("dataset", None)
        edited = ["the dataset has other requests"] * (baseline.dataset_digest != other.dataset_digest)
    return edited + [f"{key} is {describe(x[1])}, not {describe(x[0])}" for key, x in differing.items()]


def warnings(name: str, baseline: Subject, other: Subject) -> Iterator[str]:
    unlike = unlike_loads(baseline, other)
    if unlike := unlike + _unlike_lengths(baseline.levels, other.levels):
        yield f"The workloads differ: in {name}, {'; '.join(unlike)}."
    for run in (each for each in (baseline, other) if each.partial_by):
        yield f"Prometheus warned, so data may be missing from {run.name}: {run.partial_by[0][:300]}."
    if baseline.slo != other.slo and baseline.tool == other.tool:
        yield f"{name} and the baseline have different SLOs, so their goodput is not compared."
    if baseline.simulated != other.simulated:
        which = (name, "the baseline") if other.simulated else ("the baseline", name)
        yield "Of the two, {} is simulated and {} is not.".format(*which)
    if baseline.tool != other.tool:
        yield (
            f"{name} was measured by {_tool_of(other)}, and the baseline by "
            f"{_tool_of(baseline)}. Their clients add different delays. Throughput is compared "
            "over whole levels, ramp-up and drain included."
        )
    before, after = both_readings(baseline, other)
    if is_watched(baseline) and is_watched(other):
        one, two = map(prompt_ratio, (baseline, other))
        if one and two and max(one, two) > _OTHER_MIX * min(one, two):
            yield (
                f"The work differs: for each output token, {name} computes {two:,.1f} of prompts, not "
                f"{one:,.1f}. Other traffic would do that, and so would another hit rate."
            )
    elif not before or not after:
        yield f"{name if before else 'The baseline'} has no levels of load, so no figure is compared."
    elif alone := sorted(before.keys() ^ after.keys()):
        yield f"Not compared, since only one of {name} and the baseline ran it: {', '.join(map(str, alone))}."


def _tool_of(subject: Subject) -> str:
    return subject.tool or ("batchscope" if subject.levels else "an unnamed tool")


def _unlike_lengths(before: list[Level], after: list[Level]) -> list[str]:
    shared = {*map(load_of, before)} & {*map(load_of, after)}
    ones, twos = ([x for x in levels if load_of(x) in shared and x.completed] for levels in (before, after))
    pairs = zip(("prompts", "replies"), _mean_lengths(ones), _mean_lengths(twos), strict=True)
    return [
        f"{noun} average {two:,.0f} tokens, not {one:,.0f}"
        for noun, one, two in pairs
        if one and two and max(one, two) > _OTHER_LENGTH * min(one, two)
    ]


def _mean_lengths(levels: list[Level]) -> tuple[float, float]:
    count = sum(level.completed for level in levels) or 1
    prompts = sum((level.mean_input_tokens or 0) * level.completed for level in levels)
    return prompts / count, sum(level.output_tokens for level in levels) / count
