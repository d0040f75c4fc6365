"""All that a report or a comparison may show of a run. What is not here cannot leak into one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from batchscope.analysis.diagnosis.overview import Overview
from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.stats.curve import Series, highest
from batchscope.records.finding import Finding
from batchscope.records.iteration import Iteration
from batchscope.records.load import Level, RequestRecord
from batchscope.records.server_log import ServerLog
from batchscope.records.slo import Slo
from batchscope.records.tune import TuneResult

Value = str | int | float | bool
Settings = dict[str, Value]


@dataclass(frozen=True, kw_only=True)
class Subject:
    name: str
    source: str = ""  # its name by its files, where a comparison has given it another
    caption: str = ""  # what was measured
    description: str = ""  # its scenario's own words, which may not hold for this run
    folder: Path | None = None
    tool: str | None = None  # that measured the levels, if we did not
    findings: list[Finding] = field(default_factory=list)  # none for a tune alone
    curves: dict[str, list[Level]] = field(
        default_factory=dict
    )  # by name; other tools' files may hold several
    tables: list[Series] = field(default_factory=list)
    search_summary: str | None = None
    slo: Slo | None = None
    tune: TuneResult | None = None
    tune_slo: Slo | None = None
    logs: list[ServerLog] = field(default_factory=list)
    partial_by: list[str] = field(default_factory=list)  # Prometheus's warnings
    load_settings: Settings = field(default_factory=dict)
    dataset_digest: str | None = None
    server_settings: Settings = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)  # a line for each file that was read
    files: list[Path] = field(default_factory=list)  # those files, which no output may replace
    # A run folder's, read when asked for.
    requests: Callable[[], Iterator[RequestRecord]] | None = None
    iterations: Callable[[], Iterator[Iteration]] | None = None

    @property
    def levels(self) -> list[Level]:
        """Of its one curve."""
        return next(iter(self.curves.values())) if len(self.curves) == 1 else []

    @property
    def finding(self) -> Finding | None:
        return self.findings[0] if self.findings else None

    @property
    def simulated(self) -> bool:
        return any(each.simulated for each in self.findings) or bool(self.tune and self.tune.simulated)

    @cached_property
    def overview(self) -> Overview:
        return Overview(self.logs, self.findings, highest(self.levels) if self.levels else None)

    @cached_property
    def servers(self) -> list[Replica]:
        """Those with samples: first the one that the finding is about, then the more detailed."""
        logs = [each.log for each in self.overview.engines if each.log.samples]
        logged = {
            log.server for log in logs if not log.is_scraped and not log.partial and len(log.samples) > 2
        }
        place = self.finding.at or "" if self.finding else ""
        about = self.finding.replicas[:1] if self.finding else []
        kept = [x for x in logs if not (x.is_scraped and x.server in logged) or place.startswith(x.source)]
        kept.sort(
            key=lambda log: (log.replica not in about, not place.startswith(log.source), -len(log.samples))
        )
        return [Replica(log) for log in kept]
