"""Sort load tools' results into curves: runs that differ in their load alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from statistics import fmean

from msgspec import structs

from batchscope.analysis.formats.load_tools.result import Result, Settings, Timing
from batchscope.analysis.formats.load_tools.summary import Summary
from batchscope.records.choices import Policy
from batchscope.records.imported import ImportedRun
from batchscope.records.load import Level
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.records.server_settings import Origin, Precedence, ServerSettings

_OTHER_LENGTH = 1.4  # the means of a few requests from one dataset differ by less
_OTHER_SPEED = 1.3  # at one load, beyond a run's noise
_MOST_NAMED = 3


@dataclass(frozen=True)
class Imported:
    """One curve."""

    run: ImportedRun
    server: ServerKind | None
    logs: list[ServerLog]  # settings, with no observation
    name: str  # what sets it apart from the others

    def is_other_server(self, log: ServerLog) -> bool:
        """Whether the log's settings contradict those that the result states."""
        pairs = (
            (getattr(own.settings, name), getattr(log.settings, name))
            for own in self.logs
            if own.server is log.server is not ServerKind.ANY
            for name in own.settings.origins
        )
        return any(logged is not None and logged != stated for stated, logged in pairs if stated is not None)


@dataclass(frozen=True)
class _Run:
    result: Result
    level: Level

    @property
    def lengths(self) -> tuple[float | None, float | None]:
        level = self.level
        return level.mean_input_tokens, level.output_tokens / level.completed if level.completed else None

    @property
    def load(self) -> float:
        return self.level.rate or self.level.concurrency

    @property
    def kind(self) -> tuple[object, ...]:
        result = self.result
        return result.tool, result.model, result.target, result.server, self.level.rate is None

    def is_like(self, other: "_Run") -> bool:
        if self.kind != other.kind:
            return False
        if self._is_of_series(other) or not (self.level.completed and other.level.completed):
            return True
        return (self.level.ttft_ms.mean is None) == (other.level.ttft_ms.mean is None) and not any(
            _differ(*pair, _OTHER_LENGTH) for pair in zip(self.lengths, other.lengths, strict=True)
        )

    def contradicts(self, other: "_Run") -> bool:
        """The same load gave another throughput, so the server was changed between them."""
        speeds = self.level.output_tokens_per_s, other.level.output_tokens_per_s
        return self.load == other.load and _differ(*speeds, _OTHER_SPEED) and not self._is_of_series(other)

    def _is_of_series(self, other: "_Run") -> bool:
        return self.result.series_id is not None and self.result.series_id == other.result.series_id


def curves(results: list[Result], timings: Mapping[str, list[Timing]]) -> list[Imported]:
    """`timings` are those that have a file of their own, by its name."""
    groups: list[list[_Run]] = []
    results = _without_copies([_with_timings(result, timings) for result in results])
    for run in sorted((_Run(each, _level(each, None)) for each in results), key=lambda x: x.level.start_s):
        group = next((group for group in reversed(groups) if run.is_like(_first_served(group))), None)
        if group is None:
            groups.append(group := [])
        elif any(map(run.contradicts, group)):
            groups.append(group := _take_repeats(group, run))
        group.append(run)
    runs = [_join(group) for group in groups]
    return [
        Imported(run, group[0].result.server_kind, _logs(run, group[0].result), _name(run, runs))
        for run, group in zip(runs, groups, strict=True)
    ]


def _with_timings(result: Result, timings: Mapping[str, list[Timing]]) -> Result:
    folder = PurePath(result.source).parent
    beside = [
        each
        for source, each in timings.items()
        if len(each) == result.figures.completed and PurePath(source).parent == folder
    ]
    return replace(result, timings=beside[0]) if len(beside) == 1 and not result.timings else result


def _without_copies(results: list[Result]) -> list[Result]:
    """AIPerf saves a summary again for its phase, and vLLM's sweep each run again in a list."""
    kept: dict[str, Result] = {}
    for result in sorted(results, key=lambda each: (not each.timings, each.source.count("/"))):
        kept.setdefault(repr((result.tool, result.model, result.server, result.figures)), result)
    ids = set(map(id, kept.values()))
    return [result for result in results if id(result) in ids]


def _take_repeats(group: list[_Run], run: _Run) -> list[_Run]:
    """A second pass begins with light loads, at which the change does not show yet."""
    taken: list[_Run] = []
    while group[-1].load < run.load and any(other.load == group[-1].load for other in group[:-1]):
        taken.insert(0, group.pop())
    return taken


def _first_served(group: list[_Run]) -> _Run:
    return next((run for run in group if run.level.completed), group[0])


def _differ(one: float | None, other: float | None, ratio: float) -> bool:
    return bool(one and other and max(one, other) > ratio * min(one, other))


def _level(result: Result, prefill_ms: float | None) -> Level:
    return result.figures.level(prefill_ms) if isinstance(result.figures, Summary) else result.figures


def _prefill_ms(summaries: list[Summary]) -> float | None:
    """A lone client's mean TTFT covers prompts of every length, and the quickest only the shortest."""
    alone_ms = [each.ttft_ms.mean for each in summaries if each.is_alone and each.ttft_ms.mean]
    return min(alone_ms or filter(None, (each.least_ttft_ms for each in summaries)), default=None)


def _with_intervals(level: Level, timings: list[Timing]) -> Level:
    if not timings or len(timings) != level.completed:  # a sample of them says less than it seems to
        return level
    from batchscope.analysis.formats.load_tools.intervals import with_intervals  # it loads numpy

    return with_intervals(level, timings)


def _join(group: list[_Run]) -> ImportedRun:
    results, first = [run.result for run in group], group[0].result
    prefill_ms = _prefill_ms([x.figures for x in results if isinstance(x.figures, Summary)])
    levels = [_with_intervals(_level(result, prefill_ms), result.timings) for result in results]
    levels.sort(key=lambda level: level.rate or level.concurrency)
    settings: Settings = {}
    for index, name in enumerate(("isl", "osl")):
        if served := [run for run in group if run.lengths[index]]:
            means, counts = [x.lengths[index] or 0 for x in served], [x.level.completed for x in served]
            settings[name] = round(fmean(means, counts))
    settings["stream"] = any(level.ttft_ms.mean for level in levels)
    settings |= {k: v for k, v in first.load.items() if all(x.load.get(k) == v for x in results)}
    return ImportedRun(
        source=_source(list(dict.fromkeys(result.source for result in results))),
        tool=first.tool,
        model=None if "://" in (first.model or "") else first.model,
        levels=levels,
        settings=settings | first.server,
    )


def _source(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    shared = [x for x in PurePath(names[0]).parents if all(PurePath(n).is_relative_to(x) for n in names)]
    if shared and shared[0].name:
        return f"{len(names):,} files in {shared[0]}"
    return ", ".join(names) if len(names) <= _MOST_NAMED else f"{names[0]} and {len(names) - 1:,} more files"


def _name(run: ImportedRun, every: list[ImportedRun]) -> str:
    def facts(one: ImportedRun) -> Settings:
        load = "by rate" if one.levels[0].rate else "by clients"
        return {"tool": one.tool, "model": one.model or "unnamed", "load": load, **one.settings}

    def differs(name: str, one: object, other: object) -> bool:
        if name in ("isl", "osl") and isinstance(one, int) and isinstance(other, int):
            return _differ(one, other, _OTHER_LENGTH)
        return one != other

    others = [facts(other) for other in every if other is not run]
    differing = [
        f"{value}" if name in ("tool", "model", "load") else f"{name}={value}"
        for name, value in facts(run).items()
        if any(differs(name, value, other.get(name, value)) for other in others)
    ]
    number = next(index for index, other in enumerate(every, 1) if other is run)
    return ", ".join([f"curve {number}", *differing[:_MOST_NAMED]])


def _logs(run: ImportedRun, result: Result) -> list[ServerLog]:
    asked = {"prompt_tokens": run.settings.get("isl"), "generated_tokens": run.settings.get("osl")}
    logs = [_log(run.source, ServerKind.ANY, asked, Precedence.ASKED)]
    if result.server_kind:
        names = {each.name for each in structs.fields(ServerSettings)}
        values: dict[str, object] = {name: value for name, value in result.server.items() if name in names}
        values["policy"] = Policy(str(values["policy"])) if "policy" in values else None
        logs.append(_log(run.source, result.server_kind, values, Precedence.LOGGED))
    return logs


def _log(source: str, server: ServerKind, values: Mapping[str, object], precedence: Precedence) -> ServerLog:
    log = ServerLog(source=source, server=server)
    for name, value in values.items():
        log.settings.state(name, value, Origin(source, precedence, "from"))
    return log
