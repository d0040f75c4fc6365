"""Turn one scrape's readings into samples, settings, events and stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import MOST_COUNTED, share, step_tokens
from batchscope.analysis.formats.track import Track
from batchscope.records.server_log import Event, EventKind, Role, Router, Sample, ServerKind, Stage

SCRAPE = "`diagnose analyze --follow http://HOST:PORT/metrics`"
_SETTINGS = ("max_batch_size", "max_num_tokens", "kv_blocks", "kv_tokens", "tokens_per_block")
_QUEUES = ("queued", "kv_queued", "swapped")
CPU, STARTED = "process_cpu_seconds_total", "process_start_time_seconds"
PROGRESS = ("steps", "output_tokens")
# Each histogram of requests' times, with the concepts of its sum and its count.
HISTOGRAMS = {"ttft": ("ttft_s", "ttfts"), "itl": ("itl_s", "itls"), "latency": ("request_s", "requests")}
USUAL_HISTOGRAMS = {
    "ttft_s": "time_to_first_token_seconds_sum",
    "ttfts": "time_to_first_token_seconds_count",
    "itl_s": "inter_token_latency_seconds_sum time_per_output_token_seconds_sum",
    "itls": "inter_token_latency_seconds_count time_per_output_token_seconds_count",
    "request_s": "e2e_request_latency_seconds_sum",
    "requests": "e2e_request_latency_seconds_count",
}


@dataclass
class Reading:
    """One engine's part of a scrape, by concept."""

    labels: dict[str, str]
    info: dict[str, str] = field(default_factory=dict)  # the labels of series that only carry settings
    values: dict[str, float] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    time_s: float | None = None
    cpu_s: dict[str, float] = field(default_factory=dict)  # of each front-end process
    started_s: float | None = None  # of the process

    @property
    def line(self) -> int:
        return self.lines.get("scheduled") or min(self.lines.values())

    def count(self, concept: str) -> int | None:
        value = self.values.get(concept)
        return None if value is None or value > MOST_COUNTED else round(value)


Readings = dict[str, Reading]  # of one process, by engine


def request_stages(reading: Reading, front_end_s: float = 0) -> list[Stage]:
    if "queue_s" not in reading.values:
        return []
    whole_s, line = reading.values.get("request_s"), reading.lines["queue_s"]
    total_s = whole_s and whole_s - front_end_s
    return [
        Stage(
            name="the queue", role=Role.ENGINE, line=line, queue_s=reading.values["queue_s"], total_s=total_s
        )
    ]


@dataclass(frozen=True)
class Metrics:
    """A server's Prometheus metrics in common terms."""

    prefix: str
    # Each concept's names over the versions. `name/value` stands for the series with that label value.
    names: dict[str, str]
    settings: Callable[[Reading], dict[str, object]] = lambda reading: {}  # of the whole server
    stated: Callable[[Reading], dict[str, object]] = lambda reading: {}  # of one engine
    stages: Callable[[Reading], list[Stage]] = request_stages
    routes: Callable[[Router, Readings, Readings], None] | None = (
        None  # of a router: a scrape, and the one before
    )
    legends: tuple[str, ...] = ()  # that only its own Grafana dashboard has

    @cached_property
    def concepts(self) -> dict[str, str]:
        return {name: concept for concept, names in self.names.items() for name in names.split()}

    @cached_property
    def families(self) -> list[str]:
        """The longest first."""
        return sorted({name.partition("/")[0] for name in self.concepts}, key=lambda x: (-len(x), x))

    @cached_property
    def prefixes(self) -> list[str]:
        stem, _, separators = self.prefix.rstrip("]").partition("[")
        return [stem + separator for separator in separators or [""]]

    def concept_of(self, family: str, labels: Mapping[str, str]) -> str | None:
        names = (family, *(f"{family}/{value}" for value in labels.values()))
        return next((self.concepts[name] for name in names if name in self.concepts), None)


def add_reading(
    collector: Collector,
    key: tuple[ServerKind, str, str],
    reading: Reading,
    before: Reading | None,
    stated: dict[str, object],
) -> Track:
    """`key` has the server, the process and the engine."""
    server, process, engine = key
    stated = {name: reading.count(name) or None for name in _SETTINGS if name in reading.values} | stated
    if drafts := reading.values.get("drafts"):
        stated["draft_tokens"] = round(reading.values.get("drafted_tokens", 0) / drafts) or None
    if sample := _sample(reading, before):
        track = collector.add(server, process, engine, sample, stated)
        track.log.counts_queue = "queued" in reading.values
    else:
        track = collector.track(server, process, engine)
        collector.state(server, process, stated, collector.origin(reading.line))
    log = track.log
    log.is_scraped = True
    log.simulated |= reading.labels.get("simulated") == "true"
    for concept, kind in (("evictions", EventKind.EVICTED), ("refused", EventKind.FRONTEND_FULL)):
        if count := growth(reading, before, concept) if before else reading.count(concept):
            finished = growth(reading, before, "finished") if before else reading.count("finished")
            track.add_event(Event(kind=kind, line=reading.lines[concept], count=count, finished=finished))
    return track


def _sample(reading: Reading, before: Reading | None) -> Sample | None:
    values, count = reading.values, reading.count
    scheduled, active, queued = count("scheduled"), count("active"), count("queued")
    if scheduled is None:
        return None
    waiting = None
    if active is not None or queued is not None:
        waiting = max(0, (active or 0) - scheduled) + sum(count(each) or 0 for each in _QUEUES)
        if "deferred" not in values:  # else the queue counts them
            waiting += count("transferring") or 0
    used = values.get("kv_blocks_used")
    if used is None and {"kv_blocks", "kv_blocks_free"} <= values.keys():
        used = values["kv_blocks"] - values["kv_blocks_free"]
    usage = share(used, values.get("kv_blocks"))
    sample = Sample(
        line=reading.line,
        time_s=reading.time_s,
        scheduled=scheduled,
        waiting=waiting,
        paused=count("paused") if "paused" in values else growth(reading, before, "evictions"),
        swapped=count("swapped"),
        deferred=count("deferred"),
        transferring=count("transferring"),
        accepted_length=values.get("accepted_length") or None,
        kv_usage=share(values.get("kv_usage"), 1) if usage is None else usage,
        kv_reserved=share(values.get("kv_blocks_reserved"), values.get("kv_blocks")),
        kv_claimed_tokens=count("kv_claimed_tokens"),
        tokens=step_tokens(scheduled, count("context_requests"), count("context_tokens")),
        context_requests=count("context_requests"),
        context_tokens=count("context_tokens"),
        output_tokens_per_s=values.get("output_rate"),
        prompt_tokens_per_s=values.get("prompt_rate"),
    )
    if before:
        _add_rates(sample, reading, before)
    _add_ratios(sample, reading, before or Reading({}, values=dict.fromkeys(values, 0)))
    return sample


def _add_ratios(sample: Sample, reading: Reading, before: Reading) -> None:
    """These need no clock. For a first scrape they are of all the time since the server's start."""
    cached, computed, queried, output, steps, drafts, accepted = (
        growth(reading, before, concept)
        for concept in (
            "cached_tokens",
            "computed_tokens",
            "queried_tokens",
            "output_tokens",
            "steps",
            "drafts",
            "accepted_tokens",
        )
    )
    if "hit_rate" in reading.values:
        sample.hit_rate = share(reading.values["hit_rate"], 1)
    elif cached is not None and (looked_up := queried or cached + (computed or 0)):
        sample.hit_rate, sample.looked_up_tokens = share(cached, looked_up), looked_up
    if transfers := growth(reading, before, "transfers"):
        took = {
            name: reading.values.get(name, 0) - before.values.get(name, 0)
            for name in ("transfer_s", "transfer_ms")
        }
        sample.transfer_ms = (1e3 * took["transfer_s"] + took["transfer_ms"]) / transfers
    for name, (total, count) in HISTOGRAMS.items() if before.lines else ():
        if (timed := growth(reading, before, count)) and total in reading.values and total in before.values:
            setattr(
                sample, f"{name}_ms", max(0.0, 1e3 * (reading.values[total] - before.values[total]) / timed)
            )
    if drafts and accepted is not None:
        sample.accepted_length = 1 + accepted / drafts
    prefill_steps = growth(reading, before, "prefill_steps")
    if before.lines and computed is not None and (every := (steps or 0) + (prefill_steps or 0)):
        sample.mean_step_tokens = (computed + (output or 0)) / every
    # Where prefills have steps of their own, the gauge leaves out the requests that one admits.
    if (
        before.lines
        and prefill_steps
        and steps
        and (decoded := round((output or 0) / steps)) > sample.scheduled
    ):
        sample.waiting, sample.scheduled = max(0, sample.active - decoded), decoded


def _add_rates(sample: Sample, reading: Reading, before: Reading) -> None:
    progress = [growth(reading, before, name) for name in (*PROGRESS, "prompt_tokens", "computed_tokens")]
    if progress[:2] != [None, None] and not any(progress):
        sample.prompt_tokens_per_s = sample.output_tokens_per_s = 0.0
        if reading.count("active") == 0:  # an idle server's gauges keep the last step's batch
            sample.scheduled = 0
    if reading.time_s is None or before.time_s is None or reading.time_s <= before.time_s:
        return
    elapsed_s = reading.time_s - before.time_s
    if (output := growth(reading, before, "output_tokens")) is not None:
        sample.output_tokens_per_s = output / elapsed_s
        prompt = growth(
            reading, before, "computed_tokens" if "computed_tokens" in reading.values else "prompt_tokens"
        )
        sample.prompt_tokens_per_s = None if prompt is None else prompt / elapsed_s
    if (ended := growth(reading, before, "requests")) is not None:
        sample.requests_per_s = ended / elapsed_s
    if processes := reading.cpu_s.keys() & before.cpu_s.keys():
        sample.frontend_cores = (
            max(reading.cpu_s[each] - before.cpu_s[each] for each in processes) / elapsed_s
        )


def growth(reading: Reading, before: Reading | None, concept: str) -> int | None:
    if before is None or concept not in reading.values or concept not in before.values:
        return None
    return max(0, round(reading.values[concept] - before.values[concept]))
