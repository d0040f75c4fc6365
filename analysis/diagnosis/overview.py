"""A row for each replica, and the findings in the order of time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from msgspec import structs

from batchscope.analysis.diagnosis.timeline import NO_FAULT, clock, join_spans
from batchscope.analysis.evidence.fleet import Fleet, differing_settings, fleets_of, phase_of
from batchscope.analysis.evidence.merge import merge
from batchscope.analysis.evidence.names import address_of
from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.evidence.steps import hit_rate
from batchscope.analysis.formats.metrics.histograms import quantiles_ms
from batchscope.analysis.formats.metrics.scrape import HISTOGRAMS
from batchscope.records.finding import Cause, Finding, Span
from batchscope.records.fleet import Episode, ReplicaRow, Wait
from batchscope.records.load import Level
from batchscope.records.server_log import Sample, ServerLog

_SIGNALS = ("running", "waiting", "output_tokens_per_s", "kv_usage")
_LEAST_CALM_S = 60
_MOST_EPISODES = 200


@dataclass(frozen=True)
class Overview:
    logs: Sequence[ServerLog]
    findings: Sequence[Finding]
    level: Level | None = None  # that was judged

    @cached_property
    def engines(self) -> list[Replica]:
        return list(map(Replica, merge(list(self.logs))))

    @cached_property
    def fleets(self) -> list[Fleet]:
        """Metrics come first, as they show an idle replica too."""
        fleets = dict.fromkeys(fleets_of(self.engines).values())
        return sorted(fleets, key=lambda fleet: not fleet.replicas[0].log.is_scraped)

    @cached_property
    def replicas(self) -> list[ReplicaRow]:
        figures: dict[str, dict[str, Any]] = defaultdict(dict)
        judged: dict[str, Replica] = {}
        for fleet in self.fleets:
            for replica, own in self._figures(fleet):
                figures[replica.name] = own | figures[replica.name]
                if replica.settings.launched or replica.name not in judged:
                    judged[replica.name] = replica
        starts = defaultdict(list)
        for engine in (each for each in self.engines if each.name):
            starts[engine.name].append(engine)
        shown = [judged.get(name, some[-1]) for name, some in starts.items()]
        rows = [
            ReplicaRow(
                name=replica.name,
                sources=list(dict.fromkeys(each.log.source for each in starts[replica.name])),
                phase=phase_of(replica),
                settings=settings,
                causes=self._causes_of(replica.name, is_alone=len(shown) == 1),
                **figures[replica.name],
            )
            for replica, settings in zip(shown, differing_settings(shown), strict=True)
        ]
        return self._with_workers(rows)

    def _causes_of(self, name: str, *, is_alone: bool) -> list[Cause]:
        return list(dict.fromkeys(x.cause for x in self.findings if name in x.replicas or is_alone))

    def _figures(self, fleet: Fleet) -> Iterator[tuple[Replica, dict[str, float]]]:
        """Of each name, its start with the most of the judged time. One that has none shows its own load."""
        columns = self._judged_columns(fleet)
        counts = (~np.isnan(fleet.signals["running"][:, columns])).sum(axis=1)
        best = {fleet.replicas[row].name: row for row in counts.argsort(kind="stable").tolist()}
        usual = fleet.loads(columns, least_share=0)
        for row in best.values():
            replica, own = fleet.replicas[row], columns
            if not counts[row]:
                own = np.flatnonzero(fleet.active[row])
            loads = usual if counts[row] else fleet.loads(own, least_share=0)
            if replica in loads.replicas:
                at = loads.replicas.index(replica)
                values = {name: loads[name][at] for name in _SIGNALS}
                values |= {"step_ms": loads.step_ms[at], "prefix_hit_rate": _hit_rate(fleet, replica, own)}
                yield replica, {name: round(float(x), 3) for name, x in values.items() if math.isfinite(x)}

    def _judged_columns(self, fleet: Fleet) -> np.ndarray:
        """The level's time, or else that with half the peak load or more, during the leading fault."""
        level, moments, is_judged = self.level, fleet.moments, np.zeros(len(fleet.moments), bool)
        if level:
            is_judged = (moments >= (level.full_load_start_s or level.start_s)) & (
                moments <= level.full_load_end_s
            )
        elif self.findings and self.findings[0].cause not in NO_FAULT and self.findings[0].time_share:
            first = self.findings[0]
            for span in (x for x in first.spans if first.replica in (None, *x.replicas) or not x.replicas):
                is_judged |= (moments >= (span.start_s or math.inf)) & (moments <= (span.end_s or 0))
        if not (level and is_judged.any()) and len(moments):
            is_judged, total = is_judged | ~is_judged.any(), fleet.active.sum(axis=0)
            is_judged &= 2 * total >= np.percentile(total[is_judged], 99)
        return np.flatnonzero(is_judged)

    def _with_workers(self, rows: list[ReplicaRow]) -> list[ReplicaRow]:
        """A router's worker is the replica at its address, or at the only one with its port, or another."""
        router = self.engines[0].log.router if self.engines else None
        if router is None:
            return rows
        by_name = {row.name: row for row in rows}
        addresses = {address_of(each.log): each.name for each in self.engines if each.name}
        ports = [(f":{each.settings.port}", each.name) for each in self.engines if each.name]
        for url, worker in router.workers.items():
            with_port = {name for port, name in ports if url.rstrip("/").endswith(port)}
            name = addresses.get(_address(url)) or (with_port.pop() if len(with_port) == 1 else url)
            row = by_name.get(name) or ReplicaRow(
                name=url, sources=[], causes=self._causes_of(url, is_alone=False)
            )
            by_name[name] = structs.replace(
                row,
                sources=list(dict.fromkeys([*row.sources, router.source])),
                routed_requests=worker.requests,
                is_healthy=worker.is_healthy,
            )
        return list(by_name.values())

    @cached_property
    def timeline(self) -> list[Episode]:
        """A time is healthy only if no replica has a fault in it. A sweep has its levels instead."""
        spans = [
            (x.cause, span) for x in self.findings for span in x.spans if span.start_s and not self.level
        ]
        faults = [(cause, span) for cause, span in spans if cause is not Cause.HEALTHY]
        healthy = join_spans([span for cause, span in spans if cause is Cause.HEALTHY])
        troubled = join_spans([span for _, span in faults])
        calm = [(Cause.HEALTHY, part) for span in healthy for part in _outside(span, troubled)]
        longest = sorted(faults + calm, key=lambda x: (x[1].start_s or 0) - (x[1].end_s or 0))[
            :_MOST_EPISODES
        ]
        return sorted((self._episode(*each) for each in longest), key=lambda episode: episode.start_s)

    def _episode(self, cause: Cause, span: Span) -> Episode:
        start_s, end_s = span.start_s or 0, span.end_s or 0
        named = [x for x in self.engines if x.name and (not span.replicas or x.name in span.replicas)]
        within = {x: samples for x in named if (samples := x.between(start_s, end_s))}
        scraped = {x.name for x in within if x.log.is_scraped}
        within = {x: samples for x, samples in within.items() if x.log.is_scraped or x.name not in scraped}
        by_name: dict[str, list[Sample]] = defaultdict(list)
        for replica, samples in within.items():
            by_name[replica.name] += samples
        every = [sample for samples in within.values() for sample in samples]
        waits = {}
        for name in HISTOGRAMS:
            histograms = [x.log.histograms[name] for x in named if name in x.log.histograms]
            percentiles = quantiles_ms(histograms, start_s, end_s, (0.5, 0.99)) or []
            waits[f"{name}_ms"] = Wait(_mean_ms(every, name), *(round(each, 1) for each in percentiles))
        has_queue = any(sample.waiting is not None for sample in every)
        return Episode(
            start=clock(start_s) or "",
            end=clock(end_s) or "",
            start_s=start_s,
            end_s=end_s,
            cause=cause,
            replicas=sorted(by_name),
            running=round(sum(sum(s.scheduled for s in own) / len(own) for own in by_name.values()), 1),
            waiting=round(sum(sum(s.waiting or 0 for s in own) / len(own) for own in by_name.values()), 1)
            if has_queue
            else None,
            **waits,
        )


def _address(url: str) -> str:
    try:
        return urlsplit(url).netloc
    except ValueError:
        return url


def _hit_rate(fleet: Fleet, replica: Replica, columns: np.ndarray) -> float:
    first, last = fleet.moments[columns[[0, -1]]]
    samples = [s for s in replica.samples if s.active and first <= (fleet.moment_of(s) or 0) <= last]
    rate = hit_rate(samples)
    return math.nan if rate is None else rate


def _outside(span: Span, others: list[Span]) -> Iterator[Span]:
    start_s, end_s = span.start_s or 0, span.end_s or 0
    for next_s, after_s in [*((x.start_s or 0, x.end_s or 0) for x in others), (math.inf, math.inf)]:
        if min(next_s, end_s) - start_s >= _LEAST_CALM_S * bool(others):
            yield structs.replace(span, start_s=start_s, end_s=min(next_s - 1, end_s))
        start_s = max(start_s, after_s + 1)


def _mean_ms(samples: list[Sample], name: str) -> float | None:
    """Each interval weighs as much as was timed in it."""
    timed = [
        (ms, (sample.output_tokens_per_s if name == "itl" else sample.requests_per_s) or 1e-6)
        for sample in samples
        if (ms := getattr(sample, f"{name}_ms")) is not None
    ]
    return round(sum(ms * weight for ms, weight in timed) / sum(w for _, w in timed), 1) if timed else None
