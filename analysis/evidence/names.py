"""Name each replica by what sets it apart, and give its log and its metrics the same name."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from urllib.parse import urlsplit

from batchscope.analysis.formats.envelope import without_rotation
from batchscope.records.server_log import GpuSample, ServerLog

_FILE = "file"
# A name is made of the first of these that tell replicas apart. Their values need no key.
_TELLING = ("pod", "instance", "", "unit", "host", "field", _FILE)
_NAMED, _SAME_PORT = -100, -10  # what such a match is worth, beside a difference in load of up to 2
_LONG_NAME = 50
_ALIKE = 0.5  # a larger difference in load is no noise

Labels = dict[str, str]


def labels_of(log: ServerLog) -> Labels:
    """A collector's bare words are one label, with an empty name."""
    first, *pairs = re.split(r"(?:^| )(\w+)=", re.sub(r"\b(DP|engine )(\d+)$", r"engine=\2", log.engine))
    labels = {
        name: value.replace("\\=", "=") for name, value in zip(pairs[::2], pairs[1::2], strict=True)
    } | ({"": first} if first else {})
    return labels | {_FILE: without_rotation(log.continues or log.source).removesuffix("/metrics")}


def name_replicas(logs: list[ServerLog]) -> None:
    scraped, logged = ([log for log in logs if log.is_scraped is side] for side in (True, False))
    for some in (scraped, logged):
        for log, name in zip(some, _names(some), strict=True):
            log.replica = name
    for kind in {log.server for log in scraped}:
        sides = ([log for log in some if log.server is kind] for some in (scraped, logged))
        for metrics, starts in pair_up(*sides):
            for log in starts:
                log.replica = metrics[0].replica


def _names(logs: list[ServerLog]) -> list[str]:
    every = list(map(labels_of, logs))
    keys = dict.fromkeys([*_TELLING, *(key for labels in every for key in labels)])
    if not _has_twin_processes(logs, every):  # else a new pid is only a restart
        keys.pop("pid", None)
    chosen: list[str] = []

    def count(some: list[str]) -> int:
        return len({tuple(map(labels.get, some)) for labels in every})

    for key in keys:
        chosen += [key] * (count([*chosen, key]) > count(chosen))
    for key in {"", _FILE} & {*chosen}:
        values = _without_common([labels.get(key, "") for labels in every], keeps_end=key == _FILE)
        for labels, value in zip(every, values, strict=True):
            labels[key] = value

    def name(log: ServerLog, labels: Labels) -> str:
        labels = {"engine": "0"} | labels  # a log leaves out the first one's number
        parts = [labels[x] if x in _TELLING else f"{x}={labels[x]}" for x in chosen if labels.get(x)]
        text = " ".join(parts) or next((labels[key] for key in _TELLING if labels.get(key)), log.source)
        return text.replace("engine=", "DP") if re.search(r"DP\d+$", log.engine) else text

    return list(map(name, logs, every))


def _without_common(texts: list[str], *, keeps_end: bool) -> list[str]:
    """The words and folders that all begin with, or end with. A URL stays whole."""
    texts = [re.sub(r"-[\da-f]{64}", "", text) for text in texts]  # a container's id, in its log's name
    marks = " /" if keeps_end or max(map(len, texts)) < _LONG_NAME else " /._"
    parts = [re.findall(f"[{marks}]?[^{marks}]*", text)[:-1] for text in texts if text]
    if any("://" in text for text in texts) or len(set(map(tuple, parts))) < 2:
        return texts
    start = _count_common(parts)
    end = 0 if keeps_end else _count_common([each[:start:-1] for each in parts])
    kept = ("".join(each[start : len(each) - end]).strip(marks) for each in parts)
    return [text and next(kept) for text in texts]


def _count_common(lists: list[list[str]]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda same: len(set(same)) == 1, zip(*lists, strict=False)))


def _has_twin_processes(logs: list[ServerLog], every: list[Labels]) -> bool:
    """Whether two that differ only by their pids write to a file at once."""
    last_lines: dict[object, int] = {}
    for log, labels in zip(logs, every, strict=True):
        if log.samples and "pid" in labels:
            rest = tuple(pair for pair in labels.items() if pair[0] != "pid")
            if log.samples[0].line < last_lines.get(rest, 0):
                return True
            last_lines[rest] = log.samples[-1].line
    return False


def pair_up(first: list[ServerLog], second: list[ServerLog]) -> Iterator[tuple[list[ServerLog], ...]]:
    """Two views of the same replicas give, for each, its starts in the first and in the second.

    They go by a name, a port, or their load; and where nothing tells, by the order in which they came.
    """
    sides: list[dict[str, list[ServerLog]]] = [defaultdict(list), defaultdict(list)]
    for side, logs in zip(sides, (first, second), strict=True):
        for log, name in zip(logs, _names(logs), strict=True):
            side[name].append(log)
    ones, others = ([_Traits(logs) for logs in side.values()] for side in sides)
    pairs = sorted(
        (one.distance_to(other), abs(i - j), i, j)
        for i, one in enumerate(ones)
        for j, other in enumerate(others)
    )
    taken: tuple[set[int], set[int]] = set(), set()
    for distance, _, i, j in pairs:
        if i not in taken[0] and j not in taken[1] and (distance <= 0 or len(ones) == len(others)):
            taken[0].add(i)
            taken[1].add(j)
            yield ones[i].logs, others[j].logs


class _Traits:
    def __init__(self, logs: list[ServerLog]) -> None:
        self.logs, self.labels = logs, labels_of(logs[-1])
        self.words = _words_of(logs[-1])
        self.port = logs[-1].settings.port or port_of(logs[-1])
        busy = sorted((s.active, s.scheduled) for log in logs for s in log.samples if s.active) or [(0, 0)]
        self.load = list(map(fmean, zip(*busy[len(busy) // 2 :], strict=True)))

    def distance_to(self, other: "_Traits") -> float:
        gap = sum(abs(one - two) / (one + two + 2) for one, two in zip(self.load, other.load, strict=True))
        is_named = self.labels.get("pod") in other.words
        is_rank = self.labels.get("engine", self.labels.get("dp_rank", "0")) == other.labels.get(
            "engine", "0"
        )
        is_port = self.port is not None and self.port == other.port
        return gap * (gap > _ALIKE) + _NAMED * is_named + _SAME_PORT * is_port + (not is_rank)


def are_ranks_of_one(one: ServerLog, other: ServerLog) -> bool:
    """Data-parallel ranks, which their own server shares the load among."""
    ones, others = (
        {k: v for k, v in labels_of(x).items() if k not in ("engine", "dp_rank")} for x in (one, other)
    )
    return ones == others


def address_of(log: ServerLog) -> str:
    """HOST:PORT, if it was scraped."""
    labels = labels_of(log)
    return labels.get("instance") or (
        urlsplit(log.source).netloc if re.match(r"https?://", log.source) else ""
    )


def port_of(log: ServerLog) -> int | None:
    return int(found[1]) if (found := re.search(r":(\d{1,5})$", address_of(log))) else None


def _words_of(log: ServerLog) -> set[str]:
    text = " ".join([*labels_of(log).values(), address_of(log)])
    return {*re.split(r"[\s/:_]", text), *re.split(r"[\s/:_.]", text)}


def share_out_gpus(logs: list[ServerLog], gpus: list[GpuSample]) -> None:
    """By the GPU's id, its pod or its machine. Samples that name none of the replicas are of them all."""
    words = [_words_of(log) for log in logs]
    by_owner: dict[tuple[int, str], list[GpuSample]] = defaultdict(list)
    for sample in gpus:
        for rank, owners in enumerate(([sample.uuid], [sample.pod], sample.nodes)):
            for owner in filter(None, owners):
                by_owner[rank, owner].append(sample)
    joined = [
        next(filter(None, (by_owner.get((rank, word)) for rank in range(3) for word in sorted(own))), [])
        for own in words
    ]
    # A cluster's Prometheus also has the GPUs of other jobs.
    is_wider = len({(sample.pod, sample.nodes) for sample in gpus}) > 1 and any(
        "instance=" in x.engine or "pod=" in x.engine for x in logs
    )
    for log, own, its_words in zip(logs, joined, words, strict=True):
        labels = labels_of(log)
        own = [
            s
            for s in own
            if s.gpu == labels.get("gpu", s.gpu)
            and (s.pod in its_words or not (s.pod and "pod" in labels) or s.uuid in its_words)
        ]
        log.gpus = own if any(joined) or is_wider else gpus
