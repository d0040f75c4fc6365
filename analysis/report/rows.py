"""A run's records as flat tables, for CSV and for pandas. docs/reports.md lists their columns."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple

from msgspec import structs

from batchscope.analysis.report.subject import Subject
from batchscope.records.fleet import ReplicaRow
from batchscope.records.iteration import Iteration
from batchscope.records.load import Goodput, Level, Stats
from batchscope.records.server_log import Sample
from batchscope.records.tune import KNOBS

Row = tuple[object, ...]
TEXT_COLUMNS = ("failure", "error", "policy", "limit", "phase")  # of those that may be empty
_NESTED = dict.fromkeys(("ttft_ms", "itl_ms", "latency_ms", "first_answer_ms"), Stats.__struct_fields__) | {
    "goodput": Goodput.__struct_fields__
}
_LEVEL_FIELDS = [
    name
    for name in Level.__struct_fields__
    if name not in (*_NESTED, "failures", "audit", "capped_rate", "conversations")
]
_LEVEL_COLUMNS = [*_LEVEL_FIELDS, *(f"{name}_{part}" for name, parts in _NESTED.items() for part in parts)]
_REQUEST_FIELDS = """
level client start_s end_s send_delay_ms input_tokens input_tokens_estimated output_tokens
output_tokens_estimated
""".split()  # noqa: SIM905

_OF_TURNS = ("conversation", "turn", "think_s", "cached_tokens", "reusable_tokens", "first_answer_ms")

_SUMMED = ("input_tokens", "output_tokens", "cached_tokens", "reusable_tokens")


class Rows(NamedTuple):
    columns: list[str]
    rows: Iterable[Row]


def _level_row(level: Level) -> Row:
    nested = (getattr(getattr(level, name), part, None) for name, parts in _NESTED.items() for part in parts)
    return (*(getattr(level, name) for name in _LEVEL_FIELDS), *nested)


def _levels(subject: Subject) -> Rows:
    rows = [(*_level_row(level), name) for name, levels in subject.curves.items() for level in levels]
    return Rows([*_LEVEL_COLUMNS, "curve"], rows)


def _requests(subject: Subject) -> Rows:
    def rows() -> Iterator[Row]:
        for record in subject.requests() if subject.requests else ():
            ttft_ms, latency_ms = next(iter(record.chunks_ms), None), (record.end_s - record.start_s) * 1e3
            itl_ms = record.mean_itl_ms
            times_ms = ttft_ms, itl_ms and round(itl_ms, 3), round(latency_ms, 3)
            stored = (getattr(record, name) for name in _REQUEST_FIELDS)
            more = (getattr(record, name) for name in _OF_TURNS)
            yield *stored, *times_ms, plain(record.failure), record.error, is_simulated, *more

    is_simulated = any(level.simulated for level in subject.levels)
    return Rows(
        [*_REQUEST_FIELDS, "ttft_ms", "itl_ms", "latency_ms", "failure", "error", "simulated", *_OF_TURNS],
        rows(),
    )


def _conversations(subject: Subject) -> Rows:
    def rows() -> Iterator[Row]:
        turns = defaultdict(list)
        has_turns = any(level.conversations for level in subject.levels)
        for record in subject.requests() if subject.requests and has_turns else ():
            turns[record.level, record.conversation].append(
                structs.replace(record, chunks_ms=record.chunks_ms[:1])
            )
        for key, every in turns.items():
            counts = ([getattr(each, name) for each in every] for name in _SUMMED)
            yield (
                *key,
                every[0].turn,
                len(every),
                sum(bool(each.failure) for each in every),
                *(sum(filter(None, each)) if any(x is not None for x in each) else None for each in counts),
                round(sum(each.end_s - each.start_s for each in every), 3),
                round(every[-1].end_s - every[0].start_s, 3),
                max((ms for each in every for ms in each.chunks_ms), default=None),
                any(level.simulated for level in subject.levels),
            )

    times = ("waited_s", "lasted_s", "worst_ttft_ms")
    return Rows(
        ["level", "conversation", "first_turn", "turns", "failed", *_SUMMED, *times, "simulated"], rows()
    )


def _iterations(subject: Subject) -> Rows:
    steps = subject.iterations() if subject.iterations else ()
    return Rows(
        list(Iteration.__struct_fields__), (tuple(map(plain, structs.astuple(step))) for step in steps)
    )


def _samples(subject: Subject) -> Rows:
    rows = (
        (log.source, log.engine, *structs.astuple(sample), log.thinning, log.simulated)
        for log in subject.logs
        for sample in log.samples
    )
    return Rows(["source", "engine", *Sample.__struct_fields__, "thinning", "simulated"], rows)


def _replicas(subject: Subject) -> Rows:
    def flat(value: object) -> object:
        value = [f"{name}={each}" for name, each in value.items()] if isinstance(value, dict) else value
        return "; ".join(value) if isinstance(value, list) else value

    rows = (tuple(map(flat, structs.astuple(row))) for row in subject.overview.replicas)
    return Rows(list(ReplicaRow.__struct_fields__), rows)


def _trials(subject: Subject) -> Rows:
    result, rows = subject.tune, []
    others = [name for name in result.grid if name not in KNOBS] if result else []
    for trial in result.trials if result else ():
        is_chosen = result is not None and trial.settings == result.recommended
        own = (
            *map(trial.settings.given.get, (*KNOBS, *others)),
            is_chosen,
            trial.outcome,
            trial.limit,
            trial.kv_tokens,
        )
        rows.append(
            (*map(plain, own), *_level_row(trial), *(trial.output_tokens_per_s_range or (None, None)))
        )
    ends = ("output_tokens_per_s_low", "output_tokens_per_s_high")
    settings = (*KNOBS, *(f"values.{name}" for name in others))  # a name may be that of a figure too
    return Rows([*settings, "recommended", "outcome", "limit", "kv_tokens", *_LEVEL_COLUMNS, *ends], rows)


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


TABLES: dict[str, Callable[[Subject], Rows]] = {
    "levels": _levels,
    "trials": _trials,
    "requests": _requests,
    "conversations": _conversations,
    "iterations": _iterations,
    "samples": _samples,
    "replicas": _replicas,
}


def available(subject: Subject) -> list[str]:
    return [name for name, table in TABLES.items() if next(iter(table(subject).rows), None)]
