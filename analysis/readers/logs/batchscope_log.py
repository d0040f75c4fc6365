"""The built-in engine's iteration log."""

from collections.abc import Iterator

from batchscope.analysis.readers.collector import Collector
from batchscope.analysis.readers.fields import Fields, share
from batchscope.analysis.readers.logs.base import LogReader
from batchscope.analysis.readers.logs.triton import step_tokens
from batchscope.analysis.readers.scanner import Marker, Record
from batchscope.errors import refuse_newer_format
from batchscope.records.choices import Device, Policy
from batchscope.records.iteration import ITERATION_LOG_VERSION
from batchscope.records.server_log import Sample, ServerKind

_LONGEST_HEADER = 8192


class BatchscopeReader(LogReader):
    server = ServerKind.BATCHSCOPE

    def __init__(self, collector: Collector) -> None:
        super().__init__(collector)
        self._on_gpu = False  # elsewhere there are no graphs to miss

    def markers(self) -> Iterator[Marker]:
        yield Marker("batchscope_iteration_log:", self._read_header, in_object=True)
        yield Marker("waiting_requests:", self._read_step, in_object=True)

    def _read_header(self, record: Record) -> bool:
        fields, origin = Fields(record, most=_LONGEST_HEADER), self.collector.origin(record.line)
        refuse_newer_format(
            origin.place, fields.count("batchscope_iteration_log") or 0, ITERATION_LOG_VERSION
        )
        self._on_gpu = fields.text("device") == Device.CUDA
        largest_graph = fields.count("max_graph_batch_size")
        values = {
            "kv_blocks_uncapped": fields.count("kv_blocks_uncapped"),
            "frontend_limit": fields.count("frontend_limit") or None,
            "max_seq_len": fields.count("max_seq_len"),
            "policy": next((policy for policy in Policy if policy == fields.text("policy")), None),
            "chunked_prefill": fields.flag("chunked_prefill"),
            "cuda_graphs": bool(largest_graph) if self._on_gpu else None,
            "max_graph_batch_size": largest_graph or None,
            "overlap": None if fields.text("device") == Device.CPU else fields.flag("overlap"),
        }
        return self.collector.start_up(self.server, record.host, values, origin)

    def _read_step(self, record: Record) -> bool:
        fields = Fields(record)
        scheduled, waiting = fields.count("scheduled_requests"), fields.count("waiting_requests")
        if scheduled is None or waiting is None:
            return False
        context, context_tokens = fields.count("context_requests"), fields.count("context_tokens")
        used, free = fields.count("kv_blocks_used"), fields.count("kv_blocks_free")
        blocks = None if used is None or free is None else used + free
        sample = Sample(
            line=record.line,
            iteration=fields.count("iteration"),
            time_s=fields.number("start_s"),
            scheduled=scheduled,
            waiting=waiting,
            paused=fields.count("paused_requests"),
            kv_usage=share(used, blocks),
            kv_reserved=share(fields.count("kv_blocks_reserved"), blocks),
            graph=bool(fields.count("graph_batch_size")) if self._on_gpu and context == 0 else None,
            tokens=step_tokens(scheduled, context, context_tokens),
            context_requests=context,
            context_tokens=context_tokens,
            step_ms=fields.number("step_ms"),
            device_ms=fields.number("device_ms"),
        )
        stated = {
            name: fields.count(name) or None
            for name in ("max_batch_size", "max_num_tokens", "tokens_per_block")
        }
        track = self.collector.add(
            self.server, record.host, "", sample, stated | {"kv_blocks": blocks or None}
        )
        track.log.simulated |= bool(fields.flag("simulated"))
        return True
