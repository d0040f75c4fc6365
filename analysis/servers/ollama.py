"""Ollama: its slots from the start-up lines, and its load from the line that each finished request logs."""

import re
from collections import deque
from collections.abc import Iterator

from batchscope.analysis.formats import prefixes
from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import NUMBER
from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.options import Options, count
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.skim import REQUEST_RUN
from batchscope.analysis.servers.base import Job, ServerDefinition
from batchscope.analysis.servers.knobs import VALUE, Knob, raised
from batchscope.records.server_log import Sample, ServerKind

_UNITS_S = {"h": 3600, "ms": 1e-3, "m": 60, "s": 1}
_PART = re.compile(rf"({NUMBER})({'|'.join(_UNITS_S)})")
_REQUEST = pattern(
    r"\[GIN\](.{18,24})\|200\|([\d.hms]{2,30})\|[^|]{0,60}\|POST/"
    r"(?:api/(?:chat|generate)|v1/(?:chat/completions|completions|responses|messages))"
)
_SPLIT = pattern(r"(\d{1,3})%/\d{1,3}$")
_MOST_OVERLAPPING = 1024
_CLOCK_STEP_S = 1
_MODELFILE = "the Modelfile"


class OllamaReader(LogReader):
    server = ServerKind.OLLAMA

    def __init__(self, collector: Collector, options: Options) -> None:
        super().__init__(collector, options)
        self._ends: dict[str, deque[Sample]] = {}

    def markers(self) -> Iterator[Marker]:
        yield Marker("[GIN]", self._read_request, is_weak=True, run=REQUEST_RUN)
        yield self.setting("OLLAMA_NUM_PARALLEL:", "<max_batch_size>[A-Z\\]]")
        yield self.setting("layers.model=", "<layers> layers.offload=<gpu_layers>", any_time=True)
        yield Marker("% CPU/GPU", self._read_split)
        # What a model really gets: some architectures are held to one slot.
        yield self.setting("LoraPath:[] Parallel:", "<max_batch_size>[A-Z]")
        yield self.setting("msg=starting llama", r".{0,1000}?(?:--parallel|-np)<max_batch_size>\D")

    def _read_split(self, record: Record) -> bool:
        """As `ollama ps` lists a model."""
        if (found := _SPLIT.search(record.before)) is None:
            return False
        values = {"host_share": min(100, int(found[1])) / 100}
        return self.collector.state(self.server, record.host, values, self.collector.origin(record.line))

    def _read_request(self, record: Record) -> bool:
        """It logs no batch. Each request's duration shows that it was there as earlier ones ended."""
        found = record.match(_REQUEST)
        slots = self.collector.settings(self.server, record.host).max_batch_size
        if not found or (end_s := prefixes.last_time_s(found[1])) is None:
            return False
        took_s = sum(float(count) * _UNITS_S[unit] for count, unit in _PART.findall(found[2]))
        ends = self._ends.setdefault(record.host, deque(maxlen=_MOST_OVERLAPPING))
        for earlier in reversed(ends):
            if (earlier.time_s or 0) < end_s + _CLOCK_STEP_S - took_s:  # it may have ended first
                break
            if not slots or earlier.scheduled < slots:
                earlier.scheduled += 1
            else:
                earlier.waiting = (earlier.waiting or 0) + 1
        ends.append(Sample(line=record.line, time_s=end_s, scheduled=1, waiting=0 if slots else None))
        self.collector.add(self.server, record.host, "", ends[-1]).log.partial = True
        return True


SERVER = ServerDefinition(
    kind=ServerKind.OLLAMA,
    title="Ollama",
    has_slots=True,
    runs_on_cpus=True,
    kv_cap=Knob("OLLAMA_CONTEXT_LENGTH", "raise OLLAMA_CONTEXT_LENGTH", {"OLLAMA_CONTEXT_LENGTH": VALUE}),
    max_batch_size=raised("OLLAMA_NUM_PARALLEL", ": each slot takes the memory of a whole context"),
    max_num_tokens=raised("num_batch", where=_MODELFILE),
    chunking=Knob("num_batch", "lower num_batch to {value}", {"num_batch": VALUE}, where=_MODELFILE),
    pool_field="the KV cache's size as the model loads",
    scheduled_field="a sweep's effective batch",
    collect="analyze its whole log after a minute of load, or run `diagnose sweep --url URL`",
    readers=(OllamaReader,),
    options=Options([("num_parallel", "max_batch_size", count)]),
    environment_prefix="ollama_",
    programs={r"ollama serve|(?<=ollama/)ollama(?::\S+)?": Job.SERVE},
    defaults={"launched": lambda settings: [("max_batch_size", 1, None)]},
)
