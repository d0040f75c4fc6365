"""Sort series by the process and the engine that they describe."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from batchscope.errors import InputError
from batchscope.records.server_log import ServerKind

_TARGET_LABELS = ("instance", "pod")
_ENGINE_LABELS = ("model", "model_name", "engine", "dp_rank", "worker", "node", "UUID")
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank", "prometheus_replica")
_PRIORITY = "priority"  # its empty value is the total
MOST_ENGINES = 2000  # each of Triton's models counts as one

Value = TypeVar("Value")


class Series(NamedTuple, Generic[Value]):
    server: ServerKind
    concept: str
    family: str
    labels: dict[str, str]
    value: Value
    line: int


class Key(NamedTuple):
    server: ServerKind
    target: str  # the labels of what was scraped
    engine: str


def _pair(name: str, labels: Mapping[str, str]) -> str:
    """Only a label's own sign is left bare, so that pairs can be split again."""
    return f"{name}=" + labels[name].replace("=", "\\=")


def target_of(labels: Mapping[str, str]) -> str:
    return " ".join(_pair(name, labels) for name in _TARGET_LABELS if name in labels)


class Engines:
    """An engine has one batch, so any label that tells batches apart tells engines apart."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._labels = dict.fromkeys((*_TARGET_LABELS, *_ENGINE_LABELS))
        self._seen: set[tuple[str, ...]] = set()

    def sort(self, series: Sequence[Series[Value]]) -> dict[Key, dict[str, list[Series[Value]]]]:
        """By concept, those that add up to it."""
        batches = [each for each in series if each.concept == "scheduled"]
        values: dict[tuple[ServerKind, str], set[str]] = defaultdict(set)
        for each in batches:
            for name, value in each.labels.items():
                values[each.server, name].add(value)
        varying = (name for (_, name), seen in values.items() if len(seen) > 1)
        self._labels |= dict.fromkeys(name for name in varying if name not in (*_RANK_LABELS, _PRIORITY))
        engines = {(each.server, self._labels_of(each)) for each in batches}

        @functools.cache
        def key_of(server: ServerKind, labels: tuple[str, ...]) -> Key:
            """A series that lacks some of the labels is of the only engine that has the rest."""
            if (server, labels) not in engines:
                whole = [other for kind, other in engines if kind is server and {*labels} <= {*other}]
                labels = whole[0] if len(whole) == 1 else labels
            self._count(labels)
            target = [label for label in labels if label.partition("=")[0] in _TARGET_LABELS]
            return Key(server, " ".join(target), " ".join(labels[len(target) :]))

        totals = {each.family for each in series if each.labels.get(_PRIORITY) == ""}
        found: dict[Key, dict[str, list[Series[Value]]]] = {}
        for each in series:
            if not (each.family in totals and each.labels.get(_PRIORITY)):
                concepts = found.setdefault(key_of(each.server, self._labels_of(each)), {})
                if not (same := concepts.setdefault(each.concept, [])) or _adds_to(each, same[0]):
                    same.append(each)
        return found

    def _labels_of(self, series: Series[Value]) -> tuple[str, ...]:
        return tuple(_pair(name, series.labels) for name in self._labels if name in series.labels)

    def _count(self, labels: tuple[str, ...]) -> None:
        self._seen.add(labels)
        if len(self._seen) > MOST_ENGINES:
            raise InputError(
                f"{self._source} has the metrics of over {MOST_ENGINES:,} engines and models, "
                "which is the limit. Give those of one deployment."
            )


def _adds_to(series: Series[Value], first: Series[Value]) -> bool:
    """Outcomes and methods do. Ranks each report the same batch, and a version may spell a figure twice."""
    is_same_rank = all(series.labels.get(name) == first.labels.get(name) for name in _RANK_LABELS)
    return is_same_rank and (series.family == first.family or series.concept == "transferring")
