"""Replicas that do the same work, on one clock."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from batchscope.analysis.evidence.names import are_ranks_of_one, labels_of
from batchscope.analysis.evidence.replica import Replica, were_up_together
from batchscope.analysis.formats.metrics.time_series import Floats, nearest_of, usual_gap
from batchscope.records.server_log import Sample
from batchscope.records.server_settings import Precedence

SIGNALS: dict[str, Callable[[Sample], float | None]] = {
    "running": lambda s: s.scheduled,
    "waiting": lambda s: s.waiting,
    "output_tokens_per_s": lambda s: _output_rate(s),
    "prompt_tokens_per_s": lambda s: s.prompt_tokens_per_s,
    "kv_usage": lambda s: s.kv_usage,
    "itl_ms": lambda s: s.itl_ms or (None if s.context_requests else s.step_ms),
    "ttft_ms": lambda s: s.ttft_ms,
    "latency_ms": lambda s: s.latency_ms,
}
_ZERO_WHEN_IDLE = [0, 1, 2, 3, 4]
_MOST_MOMENTS, _MOST_ASKED = 4000, 64
_LEAST_REACH_S, _LONE_REACH_S = 5, 30  # from a sample to the moments that it stands for
_SETTLING_S = 180
_WARM_UP_REQUESTS = 2
_BURST = 64  # a thinned log's samples come in runs of so many
_PREFILL_RATIO = 200  # of prompt tokens to output. A server for prefills gives one token a request
_FEWEST_UNTIMED = 3  # lone scrapes in files of their own. Two may be from before and after a restart
_PHASE = re.compile(r"(?<![a-z])(prefill|decode)(?![a-z])")
_ASKED_FOR = """
max_batch_size max_num_tokens kv_fraction policy chunked_prefill cuda_graphs overlap prefix_cache tp precision
kv_precision draft_tokens offloaded_gib frontend_limit
""".split()  # noqa: SIM905
_COMPARED = (*_ASKED_FOR, "kv_tokens", "max_seq_len", "version", "model")
_SAME_POOL = 0.9  # free memory differs a little between like cards
_DEPLOYMENT = ("model", "model_name", "namespace", "cluster")


@dataclass(frozen=True)
class Loads:
    """Each signal's mean for some replicas, over the same moments. NaN is not known."""

    replicas: list[Replica]
    means: dict[str, Floats]
    is_settled: NDArray[np.bool_]  # neither just added to the fleet, nor being drained

    def __getitem__(self, signal: str) -> Floats:
        return self.means[signal]

    @cached_property
    def active(self) -> Floats:
        return self["running"] + np.nan_to_num(self["waiting"])

    @cached_property
    def step_ms(self) -> Floats:
        """By Little's law, where the server does not time it."""
        with np.errstate(all="ignore"):
            implied = 1e3 * self["running"] / self["output_tokens_per_s"]
        return np.where(np.isnan(self["itl_ms"]), np.where(implied > 0, implied, math.nan), self["itl_ms"])


@dataclass(frozen=True, eq=False)
class Fleet:
    replicas: list[Replica]  # each start is one

    @cached_property
    def is_timed(self) -> bool:
        return all(each.samples[0].time_s is not None for each in self.replicas if each.samples)

    @cached_property
    def moments(self) -> Floats:
        """As dense as the samples are."""
        every = np.unique(np.concatenate([[], *(moments for moments, _ in self._series)]))
        return every[:: len(every) // _MOST_MOMENTS + 1]

    @cached_property
    def table(self) -> Floats:
        return self.at(self.moments)

    @cached_property
    def signals(self) -> dict[str, Floats]:
        return dict(zip(SIGNALS, self.table, strict=True))

    @cached_property
    def active(self) -> Floats:
        """By replica and moment; 0 where it is not known."""
        return np.nan_to_num(self.signals["running"]) + np.nan_to_num(self.signals["waiting"])

    def at(self, moments: Floats) -> Floats:
        """By signal, replica and moment."""
        table = np.full((len(SIGNALS), len(self.replicas), len(moments)), math.nan)
        for row, (own, signals) in enumerate(self._series):
            for index, values in enumerate(signals):
                if (is_known := ~np.isnan(values)).any():
                    known = own[is_known]
                    nearest = nearest_of(known, moments)
                    is_near = abs(known[nearest] - moments) <= self._reach(self.replicas[row], known)
                    if self.replicas[row].log.is_scraped and self.is_timed and len(known) > 2:
                        is_near &= moments <= known[-1] + 1.5 * usual_gap(known)  # it went out of sight
                    table[index, row, is_near] = values[is_known][nearest[is_near]]
            is_idle = np.isnan(table[0, row]) & self._is_up(row, moments)
            table[np.ix_(_ZERO_WHEN_IDLE, [row], is_idle)] = 0
        # A sample reaches past its start's end, and must not stand beside the next start's.
        for rows in (rows for rows in self._rows_by_name.values() if len(rows) > 1):
            ordered = sorted(rows, key=lambda row: min(self._series[row][0], default=-math.inf))
            for earlier, later in itertools.pairwise(ordered):
                is_later = moments >= min(self._series[later][0], default=math.inf)
                table[:, earlier, is_later] = table[:, later, ~is_later] = math.nan
        return table

    def during(self, samples: Sequence[Sample]) -> Loads:
        """Of the replicas that were up at most of those samples' moments."""
        asked = np.array([self.moment_of(s) for s in samples[:: len(samples) // _MOST_ASKED + 1]], float)
        return self.loads(nearest_of(self.moments, asked[~np.isnan(asked)]), least_share=0.7)

    def throughout(self, samples: Sequence[Sample]) -> Loads:
        """At all the moments from the first of them to the last."""
        ends = np.array([self.moment_of(samples[at]) or 0 for at in (0, -1)], float)
        first, last = sorted(nearest_of(self.moments, ends).tolist())
        return self.loads(np.arange(first, last + 1, (last - first) // _MOST_ASKED + 1), least_share=0)

    def totals(self, samples: Sequence[Sample]) -> list[tuple[float, float]]:
        """At the time of each, the requests in all the replicas, as the median of three moments.

        Replicas are read at different instants, so a client that moves may be counted twice, or not at all.
        """
        times_s = [sample.time_s for sample in samples if sample.time_s is not None and self.is_timed]
        active = self.active[:, nearest_of(self.moments, np.array(times_s))].sum(axis=0)
        active[1:-1] = np.median([active[:-2], active[1:-1], active[2:]], axis=0)
        return list(zip(times_s, active.tolist(), strict=True))

    def loads(self, columns: NDArray[np.intp], least_share: float) -> Loads:
        part = self.table[:, :, columns]
        counts = (~np.isnan(part)).sum(axis=2)
        rows = np.flatnonzero(counts[0] > least_share * len(columns))
        means = np.nansum(part, axis=2)[:, rows] / np.where(counts, counts, math.nan)[:, rows]
        moments, (settled, drained) = self.moments[columns], self._settled_spans[:, rows]
        is_settled = (settled <= moments.min(initial=math.inf)) & (moments.max(initial=-math.inf) <= drained)
        replicas = [self.replicas[row] for row in rows.tolist()]
        return Loads(replicas, dict(zip(SIGNALS, means, strict=True)), is_settled)

    @cached_property
    def _settled_spans(self) -> Floats:
        """Only a long record can tell that a replica came or went."""
        spans, moments = np.tile([[-math.inf], [math.inf]], len(self.replicas)), self.moments
        for row, running in enumerate(self.signals["running"] if self.is_timed else []):
            if len(up := moments[~np.isnan(running)]):
                spans[0, row] = up[0] + _SETTLING_S if up[0] > moments[0] + _SETTLING_S else -math.inf
                spans[1, row] = up[-1] - _SETTLING_S if up[-1] < moments[-1] - _SETTLING_S else math.inf
        return spans

    def moment_of(self, sample: Sample) -> float | None:
        """With no times, one file shows the moments by its order, and lone scrapes are of one moment."""
        return sample.time_s if self.is_timed else sample.line * self._is_one_file

    @cached_property
    def _is_one_file(self) -> bool:
        return len({each.log.source for each in self.replicas}) == 1

    @cached_property
    def _rows_by_name(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, replica in enumerate(self.replicas):
            rows[replica.name].append(row)
        return rows

    @cached_property
    def _series(self) -> list[tuple[Floats, Floats]]:
        found = []
        for replica in self.replicas:
            columns = np.array(
                [list(map(read, replica.samples)) for read in (self.moment_of, *SIGNALS.values())], float
            )
            columns = columns[
                :, np.argsort(columns[0], kind="stable")[: np.count_nonzero(~np.isnan(columns[0]))]
            ]
            found.append((columns[0], columns[1:]))
        return found

    def _reach(self, replica: Replica, known: Floats) -> float:
        gap = usual_gap(known) * (_BURST * replica.log.thinning / 2 if replica.log.thinning > 1 else 1)
        if not self.is_timed:
            return 2 * gap or math.inf
        return max(_LEAST_REACH_S, 1.5 * gap) if len(known) > 2 else _LONE_REACH_S

    def _is_up(self, row: int, moments: Floats) -> NDArray[np.bool_]:
        """Where its silence is idleness. A scrape that is missing says nothing."""
        replica, log, own = self.replicas[row], self.replicas[row].log, self._series[row][0]
        if log.is_scraped or not self.is_timed or log.thinning > 1:
            return np.zeros(len(moments), bool)
        first, last = min(own[:1], default=math.inf), max(own[-1:], default=-math.inf)
        if log.life and any(were_up_together(log, x.log) for x in self.replicas if x.name != log.replica):
            # One that served a load and then fell silent was most likely taken away.
            unended_s = math.inf if replica.most_active <= _WARM_UP_REQUESTS else last
            first, last = min(first, log.life.ready_s), max(last, log.life.stopped_s or unended_s)
        has_ranks = any(labels_of(each.log).get("engine") for each in self.replicas[:2])
        for other, (times, _) in zip(self.replicas, self._series, strict=True) if has_ranks else ():
            is_sibling = other.name != log.replica and other.log.source == log.source
            if is_sibling and len(times) and times[0] <= last and are_ranks_of_one(log, other.log):
                last = max(last, times[-1])
        # One that falls silent under load has hung, or is cut off.
        was_loaded = np.append(False, self._series[row][1][0] > _WARM_UP_REQUESTS)[own.searchsorted(moments)]
        return np.array((first <= moments) & (moments <= last) & ~was_loaded, bool)


def _output_rate(sample: Sample) -> float | None:
    if sample.output_tokens_per_s is None and sample.step_ms:
        return 1e3 * sample.generating / sample.step_ms
    return sample.output_tokens_per_s


def fleets_of(replicas: Sequence[Replica]) -> dict[Replica, Fleet]:
    """Servers of other models, phases or deployments are never each other's peers."""
    replicas = [each for each in replicas if each.samples or (each.name and each.log.life)]
    traits = [_traits(each) for each in replicas]
    kinds = Counter((own["server"], key) for own in traits for key in (*own, "all"))
    jobs = Counter(
        own.get("job")
        for own in {each.name: own for each, own in zip(replicas, traits, strict=True)}.values()
    )
    groups: dict[object, list[Replica]] = defaultdict(list)
    for replica, own in zip(replicas, traits, strict=True):
        # What only some sources show cannot part them. Nor can jobs, where each replica has its own.
        keys = [key for key in own if kinds[own["server"], key] == kinds[own["server"], "all"]]
        groups[tuple((key, own[key]) for key in keys if key != "job" or max(jobs.values()) > 1)].append(
            replica
        )
    fleets = [Fleet(some) for group in groups.values() for some in _on_one_clock(group)]
    return {replica: fleet for fleet in fleets for replica in fleet.replicas}


def _traits(replica: Replica) -> dict[str, object]:
    labels, settings = labels_of(replica.log), replica.settings
    traits = {
        "server": (replica.log.server, replica.log.is_scraped),
        "phase": phase_of(replica) or "",
        "digest": settings.model_digest,
        **{key: labels.get(key) for key in (*_DEPLOYMENT, "job")},
    }
    return {key: value for key, value in traits.items() if value is not None}


def phase_of(replica: Replica) -> str | None:
    settings = replica.settings
    named = set(_PHASE.findall(f"{replica.name} {replica.log.engine}".lower().replace("_", " ")))
    if len(named) == 1 and settings.precedence("phase") is not Precedence.LOGGED:
        return str(named.pop())
    if settings.phase:
        return settings.phase
    prompt = sum(sample.prompt_tokens_per_s or 0 for sample in replica.samples)
    output = sum(sample.output_tokens_per_s or 0 for sample in replica.samples)
    return "prefill" if 0 < _PREFILL_RATIO * output < prompt else None


def _on_one_clock(replicas: list[Replica]) -> list[list[Replica]]:
    groups: dict[object, list[Replica]] = defaultdict(list)
    untimed = [each for each in replicas if each.samples and each.samples[0].time_s is None]
    lone = {each for each in untimed if each.log.is_scraped and len(each.samples) == 1}
    is_labelled = all(labels_of(each.log).keys() & {"pod", "instance"} for each in lone)
    is_fleet = is_labelled or len({each.name for each in lone}) >= _FEWEST_UNTIMED
    for replica in replicas:
        if replica in lone and is_fleet:
            groups[True].append(replica)
        else:
            groups[replica.log.source if replica in untimed else None].append(replica)
    return list(groups.values())


def differing_settings(replicas: Sequence[Replica]) -> list[dict[str, str]]:
    """For each, its values of the settings that are known to differ among them."""
    columns = {name: [_setting(each, name) for each in replicas] for name in _COMPARED}
    pools = [
        each.pool_tokens or 0 for each, shown in zip(replicas, columns["kv_tokens"], strict=True) if shown
    ]
    if pools and min(pools) >= _SAME_POOL * max(pools):
        del columns["kv_tokens"]
    columns = {name: values for name, values in columns.items() if len(set(values) - {None}) > 1}
    return [
        {name: x for name, values in columns.items() if (x := values[row])} for row in range(len(replicas))
    ]


def _setting(replica: Replica, name: str) -> str | None:
    settings = replica.settings
    value = getattr(settings, name)
    if value is None or settings.precedence(name) is Precedence.DEFAULT:
        return "default" if settings.launched and name in _ASKED_FOR else None
    if isinstance(value, bool):
        return "on" if value else "off"
    return ".".join(map(str, value)) if isinstance(value, tuple) else str(value)
