"""The built-in engine's iteration log, and the memory budget that it prints as it starts."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import MOST_COUNTED, Fields, share, step_tokens
from batchscope.analysis.formats.log_reader import COUNT, LogReader
from batchscope.analysis.formats.options import Options, count, fraction
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.skim import GAUGE_RUN
from batchscope.analysis.formats.track import Track
from batchscope.errors import refuse_newer_format
from batchscope.perf.cards import card_of_device
from batchscope.perf.models import nearest_name
from batchscope.records.choices import Device, Policy
from batchscope.records.iteration import ITERATION_LOG_VERSION
from batchscope.records.server_log import Sample, ServerKind

_LONGEST_HEADER = 8192
_BUDGET = pattern(
    rf"Memory budget on (?P<device>[^,]{{1,100}}),.{{0,500}}?--max-num-tokens (?P<budget>\d{{1,15}})"
    rf".{{0,500}}?GiB (?P<blocks>{COUNT}) blocks x (?P<block>\d{{1,9}}) = (?:{COUNT}) tokens; "
    rf"(?:capped by --max-kv-tokens, (?P<room>{COUNT})|--kv-fraction (?P<fraction>[\d.]{{1,12}}))"
)
_LIMITS = ("max_batch_size", "max_num_tokens", "tokens_per_block")
_NUMBERS = ("start_s", "step_ms", "device_ms")
Count = Annotated[int, Meta(ge=0, le=int(MOST_COUNTED))]
_Number = Annotated[float, Meta(ge=0, le=MOST_COUNTED)]


class Step(Struct, kw_only=True, gc=False):
    """What is read of an `Iteration`. A pasted line may lack most of it."""

    scheduled_requests: Count
    waiting_requests: Count
    iteration: Count | None = None
    paused_requests: Count | None = None
    context_requests: Count | None = None
    context_tokens: Count | None = None
    kv_blocks_used: Count | None = None
    kv_blocks_free: Count | None = None
    kv_blocks_reserved: Count | None = None
    graph_batch_size: Count | None = None
    max_batch_size: Count | None = None
    max_num_tokens: Count | None = None
    tokens_per_block: Count | None = None
    start_s: _Number | None = None
    step_ms: _Number | None = None
    device_ms: _Number | None = None
    simulated: bool | None = None


_COUNTS = [name for name in Step.__struct_fields__ if name not in (*_NUMBERS, "simulated")]


class BuiltinReader(LogReader):
    server = ServerKind.BATCHSCOPE

    def __init__(self, collector: Collector, options: Options) -> None:
        super().__init__(collector, options)
        self._on_gpu = False  # elsewhere there are no graphs to miss

    def markers(self) -> Iterator[Marker]:
        yield Marker("batchscope_iteration_log:", self._read_header, in_object=True)
        yield Marker("waiting_requests:", self._read_step, in_object=True, run=GAUGE_RUN)
        yield Marker("Memory budget on", self._read_budget)

    def _read_budget(self, record: Record) -> bool:
        if (found := record.match(_BUDGET)) is None:
            return False
        budget, blocks, block, room = (
            count((found[name] or "").replace(",", "")) for name in ("budget", "blocks", "block", "room")
        )
        card = card_of_device(found["device"])
        values = {
            "card": card and card.name,
            "max_num_tokens": budget,
            "kv_blocks": blocks,
            "tokens_per_block": block,
            "kv_blocks_uncapped": room // block if room and block else blocks,
            "kv_fraction": fraction(found["fraction"] or ""),
        }
        return self.collector.start_up(self.server, record.host, values, self.collector.origin(record.line))

    def _read_header(self, record: Record) -> bool:
        fields, origin = Fields(record, most=_LONGEST_HEADER), self.collector.origin(record.line)
        refuse_newer_format(
            origin.place, fields.count("batchscope_iteration_log") or 0, ITERATION_LOG_VERSION
        )
        card = card_of_device(fields.text("device_name") or "")
        self._on_gpu = fields.text("device") == Device.CUDA or card is not None
        largest_graph = fields.count("max_graph_batch_size")
        values = {
            "model": nearest_name(fields.text("model") or ""),
            "card": card and card.name,
            "kv_blocks_uncapped": fields.count("kv_blocks_uncapped"),
            "frontend_limit": fields.count("frontend_limit") or None,
            "max_seq_len": fields.count("max_seq_len"),
            "policy": next((policy for policy in Policy if policy == fields.text("policy")), None),
            "prefix_cache": fields.flag("prefix_cache"),
            "chunked_prefill": fields.flag("chunked_prefill"),
            "cuda_graphs": bool(largest_graph) if self._on_gpu else None,
            "max_graph_batch_size": largest_graph or None,
            "overlap": None if fields.text("device") == Device.CPU else fields.flag("overlap"),
        }
        return self.collector.start_up(self.server, record.host, values, origin)

    def _read_step(self, record: Record) -> bool:
        fields = Fields(record)
        if fields.count("scheduled_requests") is None or fields.count("waiting_requests") is None:
            return False
        values: dict[str, Any] = {name: fields.count(name) for name in _COUNTS}
        values |= {name: fields.number(name) for name in _NUMBERS}
        step = Step(**values, simulated=fields.flag("simulated"))
        self.add(record.host, self.sample_of(step, record.line), step)
        return True

    def sample_of(self, step: Step, line: int) -> Sample:
        blocks, context = _pool_blocks(step), step.context_requests
        return Sample(
            line=line,
            iteration=step.iteration,
            time_s=step.start_s,
            scheduled=step.scheduled_requests,
            waiting=step.waiting_requests,
            paused=step.paused_requests,
            kv_usage=share(step.kv_blocks_used, blocks),
            kv_reserved=share(step.kv_blocks_reserved, blocks),
            graph=bool(step.graph_batch_size) if self._on_gpu and context == 0 else None,
            tokens=step_tokens(step.scheduled_requests, context, step.context_tokens),
            context_requests=context,
            context_tokens=step.context_tokens,
            step_ms=step.step_ms,
            device_ms=step.device_ms,
        )

    def add(self, host: str, sample: Sample, step: Step) -> Track:
        stated = {name: getattr(step, name) or None for name in _LIMITS}
        track = self.collector.add(
            self.server, host, "", sample, stated | {"kv_blocks": _pool_blocks(step) or None}
        )
        track.log.simulated |= bool(step.simulated)
        return track


def _pool_blocks(step: Step) -> int | None:
    used, free = step.kv_blocks_used, step.kv_blocks_free
    return None if used is None or free is None else used + free
