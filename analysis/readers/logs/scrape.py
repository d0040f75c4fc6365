"""Turn one scrape's readings into samples, settings, events and stages."""

from dataclasses import dataclass, field

from batchscope.analysis.readers.collector import Collector
from batchscope.analysis.readers.fields import MOST_COUNTED, share
from batchscope.analysis.readers.logs.triton import step_tokens
from batchscope.analysis.readers.options import Options
from batchscope.analysis.readers.track import Track
from batchscope.records.choices import Policy
from batchscope.records.server_log import Event, EventKind, Role, Sample, ServerKind, Stage

_HOST = ""
_SETTINGS = ("max_batch_size", "max_num_tokens", "kv_blocks", "kv_tokens", "tokens_per_block")
_PROGRESS = ("steps", "output_tokens")


@dataclass
class Reading:
    """One engine's part of a scrape, by concept."""

    labels: dict[str, str]
    values: dict[str, float] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    families: dict[str, str] = field(default_factory=dict)
    ranks: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    time_s: float | None = None
    cpu_s: dict[str, float] = field(default_factory=dict)  # of each front-end process

    @property
    def line(self) -> int:
        return self.lines.get("scheduled") or min(self.lines.values())

    def count(self, concept: str) -> int | None:
        value = self.values.get(concept)
        return None if value is None or value > MOST_COUNTED else round(value)

    def stands_where(self, other: "Reading") -> bool:
        names = [name for name in _PROGRESS if name in self.values]
        return bool(names) and all(self.values[name] == other.values.get(name) for name in names)


Readings = dict[tuple[ServerKind, str], Reading]


def add_scrape(collector: Collector, readings: Readings, previous: Readings) -> None:
    stages = {
        stage.name: stage for reading in readings.values() if (stage := _model_stage(reading)) is not None
    }
    tracks = []
    for (server, engine), reading in readings.items():
        if "cache_config" in reading.values:
            _state_cache_config(collector, reading)
        if any(not concept.startswith(("stage", "cache_config")) for concept in reading.values):
            tracks.append(_add_reading(collector, server, engine, reading, previous.get((server, engine))))
    if stages:
        triton = {track for track in tracks if track.log.server is ServerKind.TRITON}
        for track in triton or [collector.track(ServerKind.TRITON, _HOST, "metrics")]:
            track.log.stages |= stages


def _add_reading(
    collector: Collector, server: ServerKind, engine: str, reading: Reading, before: Reading | None
) -> Track:
    if before and any(reading.values.get(name, 0) < before.values.get(name, 0) for name in _PROGRESS):
        before = None  # the counters began again
        collector.restart(server, _HOST, engine)
    stated: dict[str, object] = {name: reading.count(name) or None for name in _SETTINGS}
    for name in ("prompt_tokens", "output_tokens", "generated_tokens"):
        if requests := reading.values.get(f"count_{name}"):
            stated[name] = round(reading.values.get(f"sum_{name}", 0) / requests) or None
    stated["policy"] = Policy.STATIC_BATCH if "lockstep" in reading.values else None
    if sample := _sample(reading, before):
        if server is ServerKind.LLAMACPP and sample.waiting:  # it defers a request only when no slot is free
            stated["max_batch_size"] = sample.scheduled or None
        track = collector.add(server, _HOST, engine, sample, stated)
        track.log.counts_queue = "queued" in reading.values
    else:
        track = collector.track(server, _HOST, engine)
        collector.state(server, _HOST, stated, collector.origin(reading.line))
    log = track.log
    log.is_scraped = True
    log.simulated |= reading.labels.get("simulated") == "true"
    for concept, kind in (("evictions", EventKind.EVICTED), ("refused", EventKind.FRONTEND_FULL)):
        if count := _growth(reading, before, concept) if before else reading.count(concept):
            finished = _growth(reading, before, "finished") if before else reading.count("finished")
            track.add_event(Event(kind=kind, line=reading.lines[concept], count=count, finished=finished))
    log.stages |= {stage.name: stage for stage in _request_stages(reading)}
    return track


def _sample(reading: Reading, before: Reading | None) -> Sample | None:
    values, count = reading.values, reading.count
    scheduled, active, queued = count("scheduled"), count("active"), count("queued")
    if scheduled is None:
        return None
    waiting = None
    if active is not None or queued is not None:
        waiting = max(0, (active or 0) - scheduled) + (queued or 0) + (count("swapped") or 0)
    used = values.get("kv_blocks_used")
    if used is None and {"kv_blocks", "kv_blocks_free"} <= values.keys():
        used = values["kv_blocks"] - values["kv_blocks_free"]
    usage = share(used, values.get("kv_blocks"))
    sample = Sample(
        line=reading.line,
        time_s=reading.time_s,
        scheduled=scheduled,
        waiting=waiting,
        paused=count("paused") if "paused" in values else _growth(reading, before, "evictions"),
        swapped=count("swapped"),
        kv_usage=share(values.get("kv_usage"), 1) if usage is None else usage,
        kv_reserved=share(values.get("kv_blocks_reserved"), values.get("kv_blocks")),
        kv_claimed_tokens=count("kv_claimed_tokens"),
        tokens=step_tokens(scheduled, count("context_requests"), count("context_tokens")),
        context_requests=count("context_requests"),
        context_tokens=count("context_tokens"),
        output_tokens_per_s=values.get("output_rate"),
    )
    if before:
        _add_rates(sample, reading, before)
    return sample


def _add_rates(sample: Sample, reading: Reading, before: Reading) -> None:
    progress = [_growth(reading, before, name) for name in (*_PROGRESS, "prompt_tokens")]
    if progress[:2] != [None, None] and not any(progress):
        sample.prompt_tokens_per_s = sample.output_tokens_per_s = 0.0
        if reading.count("active") == 0:  # an idle server's gauges keep the last step's batch
            sample.scheduled = 0
    if reading.time_s is None or before.time_s is None or reading.time_s <= before.time_s:
        return
    elapsed_s = reading.time_s - before.time_s
    if (output := _growth(reading, before, "output_tokens")) is not None:
        sample.output_tokens_per_s = output / elapsed_s
        prompt = _growth(
            reading, before, "computed_tokens" if "computed_tokens" in reading.values else "prompt_tokens"
        )
        sample.prompt_tokens_per_s = None if prompt is None else prompt / elapsed_s
    if processes := reading.cpu_s.keys() & before.cpu_s.keys():
        sample.frontend_cores = (
            max(reading.cpu_s[each] - before.cpu_s[each] for each in processes) / elapsed_s
        )


def _growth(reading: Reading, before: Reading | None, concept: str) -> int | None:
    if before is None or concept not in reading.values or concept not in before.values:
        return None
    return max(0, round(reading.values[concept] - before.values[concept]))


def _state_cache_config(collector: Collector, reading: Reading) -> None:
    values = {setting: value for _, setting, value in Options(ServerKind.VLLM).read(reading.labels)}
    blocks = reading.labels.get("num_gpu_blocks", "")
    values["kv_blocks"] = int(blocks) if blocks.isdecimal() and len(blocks) < 16 else None
    collector.state(ServerKind.VLLM, _HOST, values, collector.origin(reading.lines["cache_config"]))


def _request_stages(reading: Reading) -> list[Stage]:
    values, lines = reading.values, reading.lines
    whole_s, validation_s = values.get("request_s"), values.get("validation_s")
    stages = []
    if "queue_s" in values:
        total_s = whole_s and whole_s - (validation_s or 0)
        stages.append(
            Stage(
                name="the queue",
                role=Role.ENGINE,
                line=lines["queue_s"],
                queue_s=values["queue_s"],
                total_s=total_s,
            )
        )
    if validation_s is not None and whole_s:
        knob, line = "--validation-workers", lines["validation_s"]
        stages.append(
            Stage(name="validation", role=Role.FRONTEND, line=line, knob=knob, queue_s=validation_s)
        )
        stages.append(Stage(name="the request", role=Role.WHOLE, line=lines["request_s"], total_s=whole_s))
    return stages


def _model_stage(reading: Reading) -> Stage | None:
    """Triton's models keep the template's names, perhaps with something added."""
    name = reading.labels.get("model", "")
    if not any(concept.startswith("stage") for concept in reading.values):
        return None
    word = next((word for word in ("bls", "preprocessing", "postprocessing") if word in name), None)
    role = Role.WHOLE if word == "bls" or "ensemble" in name else Role.FRONTEND if word else Role.ENGINE
    queue_us, total_us = reading.values.get("stage_queue_us"), reading.values.get("stage_total_us")
    return Stage(
        name=name,
        role=role,
        line=reading.lines.get("stage_queue_us", reading.line),
        knob=f"{word}_instance_count" if word else None,
        queue_s=None if queue_us is None else queue_us / 1e6,
        total_s=None if total_us is None else total_us / 1e6,
        pending=reading.count("stage_pending"),
    )
