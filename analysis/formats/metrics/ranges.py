"""Turn series over time into logs, by reading them back as the scrapes that they were made of."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from batchscope.analysis.formats.collector import FLEET_SAMPLES, MOST_SAMPLES, Collector
from batchscope.analysis.formats.gpus import DCGM_PREFIX, samples_of_series
from batchscope.analysis.formats.metrics import legends
from batchscope.analysis.formats.metrics.engines import Engines, Series, target_of
from batchscope.analysis.formats.metrics.histograms import BUCKET, histograms_of
from batchscope.analysis.formats.metrics.processes import Processes
from batchscope.analysis.formats.metrics.scrape import CPU, PROGRESS, STARTED, Metrics, Reading
from batchscope.analysis.formats.metrics.time_series import Floats, TimeSeries, usual_gap
from batchscope.records.server_log import ServerKind, ServerLog

SCRAPED_AT = "scraped_at"  # a series of when each point of a target was really taken
_LOOKBACK_S = 300  # for so long, Prometheus answers with the last value that it has
_OF_ALL = re.compile(r"(?i)|total|sum|all|avg|average|mean|max|min|fleet|cluster|overall")  # as a legend
_SHARES = ("kv_usage", "hit_rate")
_Engine = dict[str, list[Series[TimeSeries]]]


def step_for(span_s: float, engines: int) -> float:
    """The time between the points that are judged."""
    return span_s / min(MOST_SAMPLES, FLEET_SAMPLES / max(1, engines))


def is_read(name: str, known: Mapping[ServerKind, Metrics]) -> bool:
    """Without its labels, which may yet rule it out."""
    family = name.replace(BUCKET, "_count")
    return (
        name.startswith(DCGM_PREFIX)
        or _of_the_process(name) is not None
        or any(
            family.removeprefix(x) in each.families
            for each in known.values()
            for x in each.prefixes
            if family.startswith(x)
        )
    )


def logs_of(series: Sequence[TimeSeries], known: Mapping[ServerKind, Metrics]) -> list[ServerLog]:
    """They may come from several files."""
    series = _joined(series)
    meant = list(_meant(series, known))
    source = next((each.value.source for each in meant if each.concept == "scheduled"), None)
    source = source or next((each.source for each in series), "")
    targets: dict[tuple[ServerKind, str], dict[str, _Engine]] = defaultdict(dict)
    for (server, target, engine), concepts in Engines(source).sort(meant).items():
        targets[server, target][engine] = concepts
    others: dict[str, list[TimeSeries]] = defaultdict(list)
    for each in series:
        others[target_of(each.labels)].append(each)
    spans_s = [x.value.times_s[-1] - x.value.times_s[0] for x in meant if x.concept == "scheduled"]
    step_s = max(step_for(max(spans_s, default=0), 1), sum(spans_s) / FLEET_SAMPLES)
    end_s = max((each.times_s[-1] for each in series), default=0)
    collector = Collector(source, thins=False)
    processes = Processes(collector, {ServerKind.ANY: Metrics("", {}), **known})
    for (server, target), engines in targets.items():
        first: dict[str, ServerLog] = {}
        for readings in _scrapes(engines, others[target], step_s, end_s):
            for track, engine in processes.add(server, target, readings).items():
                first.setdefault(engine, track.log)
        for engine, log in first.items():
            log.histograms = histograms_of(engines.get(engine, {}), others[target], len(spans_s))
    gpus = samples_of_series([each for each in series if each.name.startswith(DCGM_PREFIX)])
    return collector.logs() + [ServerLog(source=source, server=ServerKind.ANY, gpus=gpus)] * bool(gpus)


def _joined(series: Sequence[TimeSeries]) -> list[TimeSeries]:
    """Pages of one series become one. One with no name is told from others by its file."""
    pages = defaultdict(list)
    for each in series:
        if len(each.times_s):
            is_named = ":" in each.name or "_" in each.name
            pages[each.name, "" if is_named else each.source, *sorted(each.labels.items())].append(each)
    return [
        TimeSeries.of(
            first.source,
            first.name,
            first.labels,
            *map(np.concatenate, zip(*((x.times_s, x.values) for x in (first, *more)), strict=True)),
        )
        if more
        else first
        for first, *more in pages.values()
    ]


def _meant(series: list[TimeSeries], known: Mapping[ServerKind, Metrics]) -> Iterator[Series[TimeSeries]]:
    """A legend that does not name its server is of the one that the others name."""
    found = []
    for each in series:
        if meaning := legends.of_metric(each.name, each.labels, known):
            found.append((meaning, each))
        elif not is_read(each.name, known) and (meaning := legends.of_legend(each.name, each.source, known)):
            in_percent = meaning.concept in _SHARES and each.values.max() > 1
            found.append(
                (meaning, dataclasses.replace(each, values=each.values / 100) if in_percent else each)
            )
    named = {meaning.server for meaning, _ in found} - {ServerKind.ANY}
    usual = named.pop() if len(named) == 1 else ServerKind.ANY
    has_parts = {x.concept for x, _ in found if not _OF_ALL.fullmatch(x.rest)}
    for (server, concept, family, rest), each in found:
        if concept in has_parts and not each.labels and _OF_ALL.fullmatch(rest):
            continue
        labels = each.labels | ({"instance": rest} if rest else {})
        yield Series(usual if server is ServerKind.ANY else server, concept, family, labels, each, 0)


def _of_the_process(name: str) -> str | None:
    """SGLang's scheduler polls, and so always takes a core."""
    return next((x for x in (CPU, STARTED) if name.endswith(x) and not name.endswith(f"scheduler_{x}")), None)


def _scrapes(
    engines: dict[str, _Engine], others: list[TimeSeries], step_s: float, end_s: float
) -> Iterator[dict[str, Reading]]:
    every = [part for concepts in engines.values() for parts in concepts.values() for part in parts]
    leading = [part for part in every if part.concept == "scheduled"] or every
    points_s = np.unique(np.concatenate([part.value.times_s for part in leading]))
    gap_s = usual_gap(points_s)

    def aligned(series: TimeSeries) -> Floats:
        """Panels that were saved apart have other steps. Lone points were asked for one after another."""
        return series.at(points_s, max(gap_s, usual_gap(series.times_s)) / 2 or _LOOKBACK_S)

    parts_of = {
        (engine, concept): np.array([aligned(part.value) for part in parts])
        for engine, concepts in engines.items()
        for concept, parts in concepts.items()
    }
    totals = {
        key: np.where(np.isnan(x).all(axis=0), math.nan, np.nansum(x, axis=0)) for key, x in parts_of.items()
    }
    stamps = [aligned(each) for each in others if each.name == SCRAPED_AT]
    times_s = np.fmax.reduce(stamps) if stamps else points_s
    times_s = np.where(np.isnan(times_s), points_s, times_s)
    kept = np.unique(times_s, return_index=True)[1] if stamps else _new_points(points_s, totals, end_s)
    kept = kept[:: max(1, round(step_s / (usual_gap(times_s[kept]) or math.inf)))]
    columns = {key: values[kept].tolist() for key, values in totals.items()}
    newest = {
        key: np.nan_to_num(x[:, kept], nan=-1).argmax(axis=0).tolist()
        for key, x in parts_of.items()
        if key[1].endswith("_info")
    }
    of_processes = {
        name: [aligned(x)[kept].tolist() for x in others if _of_the_process(x.name) == name]
        for name in (CPU, STARTED)
    }
    for index, (line, time_s) in enumerate(
        zip(times_s[kept].astype(int).tolist(), times_s[kept].tolist(), strict=True)
    ):
        readings = {}
        cpu_s = {str(n): x[index] for n, x in enumerate(of_processes[CPU]) if not math.isnan(x[index])}
        started_s = min((x[index] for x in of_processes[STARTED] if not math.isnan(x[index])), default=None)
        for engine, concepts in engines.items():
            values = {
                name: value for name in concepts if not math.isnan(value := columns[engine, name][index])
            }
            info: dict[str, str] = {}
            for name in values if newest else ():
                if (engine, name) in newest:
                    info |= concepts[name][newest[engine, name][index]].labels
            if values:
                labels = next(iter(concepts.values()))[0].labels
                readings[engine] = Reading(
                    labels, info, values, dict.fromkeys(values, line), time_s, cpu_s, started_s
                )
        if readings:
            yield readings


def _new_points(times_s: Floats, totals: dict[tuple[str, str], Floats], end_s: float) -> np.ndarray:
    """The indices of those that do not just repeat a scrape, which would look like a stall.

    A scrape is repeated at steps shorter than its interval, and while later ones are missing. Then the
    counter catches up, or the series ends. A stall is longer, costs progress, or lasts to the data's end.
    """
    counters = [values for (_, concept), values in totals.items() if concept in PROGRESS]
    if not counters or len(times_s) < 2:
        return np.arange(len(times_s))
    is_new = np.append(True, np.diff(np.nan_to_num(list(totals.values())), axis=1).any(axis=0))
    starts, gap_s = np.flatnonzero(is_new), usual_gap(times_s)
    ends = np.append(starts[1:], len(times_s)) - 1
    rates = np.diff(np.nan_to_num(counters[-1])[starts]) / np.diff(times_s[starts])
    interval_s = usual_gap(times_s[starts]) if len(starts) > 2 else gap_s
    lasted_s = times_s[ends] - times_s[starts]
    last_moving = np.maximum.accumulate(np.where(rates > 0, np.arange(len(rates)), 0))
    before = np.append(math.inf, rates[last_moving])[: len(rates)]
    is_stall = np.append((rates >= 0) & (rates < before / 2), times_s[-1] >= end_s - gap_s)
    is_stall &= np.append(times_s[starts[1:]] - times_s[ends[:-1]] < 2 * gap_s, True)
    is_real = (lasted_s > _LOOKBACK_S) | (is_stall & (lasted_s >= 2 * interval_s))
    is_idle = (
        sum(np.nan_to_num(x[starts]) for (_, name), x in totals.items() if name in ("scheduled", "queued"))
        == 0
    )
    return np.flatnonzero(is_new | np.repeat(is_real | is_idle, ends - starts + 1))
