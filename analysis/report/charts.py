"""Which figures a run has, and how to collect those that it lacks."""

from collections.abc import Callable
from typing import NamedTuple

from batchscope.analysis.evidence.window import loaded
from batchscope.analysis.report.figures import (
    activity,
    cache,
    latency,
    replicas,
    throughput,
    tuning,
    waterfall,
)
from batchscope.analysis.report.figures.style import Chart
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.servers import SERVERS
from batchscope.analysis.stats.curve import Series, highest
from batchscope.analysis.stats.tally import Tally
from batchscope.records.tune import Outcome

_MOST_OF_A_KIND = 4
_SWEEP = "Run diagnose sweep --url URL, and report on its folder"


def _throughput(subject: Subject) -> list[Chart]:
    curves = [(Series.of(levels), levels, name) for name, levels in subject.curves.items()]
    curves = curves or [(table, [], table.name) for table in subject.tables]
    finding = subject.finding if len(curves) == 1 else None
    return [
        throughput.draw(series, levels, finding, name * (len(curves) > 1))
        for series, levels, name in curves[:_MOST_OF_A_KIND]
        if series
    ]


def _for_each_curve(draw: Callable[..., Chart | None]) -> Callable[[Subject], list[Chart]]:
    def draw_all(subject: Subject) -> list[Chart]:
        curves = list(subject.curves.items())[:_MOST_OF_A_KIND]
        finding = subject.finding if len(curves) == 1 else None
        charts = (draw(levels, subject.slo, finding, name * (len(curves) > 1)) for name, levels in curves)
        return [chart for chart in charts if chart]

    return draw_all


def _activity(subject: Subject) -> list[Chart]:
    servers = [server for server in subject.servers if len(server.samples) >= activity.LEAST_SAMPLES]
    charts = []
    for server in ([each for each in servers if loaded(each.samples)] or servers)[:_MOST_OF_A_KIND]:
        log = server.log
        about = (x for x in subject.findings if server.name in x.replicas or not x.replicas)
        finding = next((x for x in about if x.replicas or (x.at or "").startswith(log.source)), None)
        name = f"{server.name}, from {log.place(log.samples[0].line)}"
        charts.append(activity.draw(server, finding, subject.levels, name * (len(servers) > 1)))
    return charts


def _replicas(subject: Subject) -> list[Chart]:
    fleets = [fleet for fleet in subject.overview.fleets if replicas.can_draw(fleet)]
    names = [{each.name for each in fleet.replicas} for fleet in fleets]
    fleets = [
        fleet for at, fleet in enumerate(fleets) if not any(names[at] <= earlier for earlier in names[:at])
    ]
    return [replicas.draw(fleet, subject.finding) for fleet in fleets[:_MOST_OF_A_KIND]]


def _waterfall(subject: Subject) -> list[Chart]:
    if not (subject.requests and subject.levels):
        return []
    level, tally = highest(subject.levels), Tally()
    position = next(index for index, each in enumerate(subject.levels) if each is level)
    for record in subject.requests():
        if record.level == position:
            tally.add(record)
    return [waterfall.draw(tally.columns(), level)] if tally.count else []


def _cache(subject: Subject) -> list[Chart]:
    found = next(filter(None, (finding.prefix_cache for finding in subject.findings)), None)
    return list(filter(None, [cache.draw(subject.levels, found)]))


def _tuning(subject: Subject) -> list[Chart]:
    result = subject.tune
    if not (result and any(trial.outcome is Outcome.RAN for trial in result.trials)):
        return []
    return [tuning.draw(result, subject.tune_slo, result.caption * bool(subject.findings))]


def _how_to_stream(subject: Subject) -> str:
    return (
        "It needs streamed replies, and for a user's speed two tokens or more."
        if subject.curves
        else f"{_SWEEP}."
    )


def _how_to_log(subject: Subject) -> str:
    title = subject.server_settings.get("server")
    known = [f" For {each.title}, {each.collect}." for each in SERVERS.values() if each.title == title]
    return (
        f"It needs {activity.LEAST_SAMPLES} or more samples of the server under load. Name its log too, "
        f"or sweep with --server-log FILE or --metrics-url URL.{''.join(known[:1])}"
    )


class Kind(NamedTuple):
    title: str
    draw: Callable[[Subject], list[Chart]]
    how_to_collect: Callable[[Subject], str]


KINDS = {
    "replicas": Kind(
        "The replicas over time",
        _replicas,
        lambda _: (
            "It needs two replicas or more, each at three moments. Name their logs, or their Prometheus."
        ),
    ),
    "throughput": Kind(
        "Throughput against the load",
        _throughput,
        lambda _: f"{_SWEEP}. A load tool's result file or a table of clients and tokens/s also does.",
    ),
    "latency": Kind(
        "Latency percentiles",
        _for_each_curve(latency.draw_percentiles),
        _how_to_stream,
    ),
    "speed": Kind("Throughput against a user's speed", _for_each_curve(latency.draw_speed), _how_to_stream),
    "cache": Kind(
        "The prefix cache against the conversations",
        _cache,
        lambda _: "Sweep with --turns or a dataset of conversations, on a server that counts cached tokens.",
    ),
    "activity": Kind("Requests and the key-value cache over time", _activity, _how_to_log),
    "waterfall": Kind("The waterfall of requests", _waterfall, lambda _: f"{_SWEEP}: it keeps each request."),
    "tuning": Kind(
        "The max_num_tokens curve",
        _tuning,
        lambda _: "Run diagnose tune --max-num-tokens 512,2048,8192 with this load, and name its folder too.",
    ),
}


def draw_all(subject: Subject) -> dict[str, list[Chart]]:
    """By kind. One that has no data has no chart."""
    return {name: kind.draw(subject) for name, kind in KINDS.items()}
