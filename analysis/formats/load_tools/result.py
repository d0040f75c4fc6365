"""One run of a load tool, as every tool's reader gives it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

from msgspec import Meta

from batchscope.analysis.formats.load_tools.summary import Summary
from batchscope.records.load import Level, Stats
from batchscope.records.server_log import ServerKind

Figure = Annotated[float, Meta(ge=0, le=1e15)]
Settings = dict[str, str | int | float | bool]


class Timing(NamedTuple):
    """Of a request that succeeded."""

    start_s: float
    ttft_ms: float | None
    latency_ms: float
    output_tokens: float


@dataclass(frozen=True, kw_only=True)
class Result:
    source: str
    tool: str
    model: str | None
    figures: Summary | Level
    timings: list[Timing] = field(default_factory=list)
    load: Settings = field(default_factory=dict)
    server: Settings = field(default_factory=dict)
    server_kind: ServerKind | None = None
    series_id: str | None = None  # shared by the runs of one command
    target: str = field(default="", repr=False)  # tells deployments apart; it may hold a URL


def known(**values: str | int | float | bool | None) -> Settings:
    return {name: value for name, value in values.items() if value is not None}


def stats(mean: float | None, p50: float | None, p90: float | None, p99: float | None) -> Stats:
    """Tools write zeros for what they did not measure."""
    if not mean:
        return Stats()
    return Stats(*(None if value is None else round(value, 3) for value in (mean, p50, p90, p99)))


def clock_s(text: str | None, form: str | None = None) -> float:
    """A time with no zone is taken as UTC, as those in logs are, so that one machine's files line up."""
    try:
        time = datetime.strptime(text or "", form) if form else datetime.fromisoformat(text or "")
    except ValueError:
        return 0.0
    return max(0.0, time.replace(tzinfo=time.tzinfo or UTC).timestamp())
