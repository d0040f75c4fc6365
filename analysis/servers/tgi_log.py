"""Text Generation Inference: start-up lines, /info, and the line that each finished request logs."""

from collections import deque
from collections.abc import Iterator

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import NUMBER
from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.normalize import GAP
from batchscope.analysis.formats.options import Options
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.skim import REQUEST_RUN
from batchscope.records.server_log import EventKind, Role, Sample, ServerKind, Stage
from batchscope.records.server_settings import Precedence

_UNITS_S = {"s": 1, "ms": 1e-3, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "us": 1e-6, "ns": 1e-9}
_TIME = pattern(rf"(validation|queue|inference)_time[=:]({NUMBER})({'|'.join(_UNITS_S)})")
_TOKEN_TIME = pattern(rf"time_per_token[=:]({NUMBER})(m?s)")
_LONGEST_TIME = 80
_NEARBY = 600  # the span's other fields are this close, in any order
_MOST_OVERLAPPING = 4096
_BRIEF_WAIT = 0.1  # of its inference time: a request waits about a step on any server


class TgiReader(LogReader):
    server = ServerKind.TGI

    def __init__(self, collector: Collector, options: Options) -> None:
        super().__init__(collector, options)
        self._ends: dict[str, deque[Sample]] = {}

    def markers(self) -> Iterator[Marker]:
        yield Marker("queue_time=", self._read_request, run=REQUEST_RUN)
        yield Marker("queue_time:", self._read_request, run=REQUEST_RUN)
        yield self.dump("Args { model_id:", Precedence.ASKED, launched=True)
        yield self.dump("validation_workers:", Precedence.LOGGED, in_object=True)
        yield self.setting("Setting max batch total tokens to", "<kv_tokens>")
        yield self.setting("KV-cache blocks:", "<kv_blocks>, size:<tokens_per_block>")
        yield self.setting("Default `max_batch_prefill_tokens` to", "<max_num_tokens>")
        yield self.setting("Default `max_input_tokens` to", "<max_input_len>")
        yield self.setting("Default `max_total_tokens` to", "<max_seq_len>")
        yield self.setting("Using prefill chunking = True", chunked_prefill=True)
        yield self.setting("Using prefill chunking = False", chunked_prefill=False)
        yield self.setting("Cuda Graphs are disabled", cuda_graphs=False)
        yield self.warning("Over budget: not enough free blocks", EventKind.POOL_FULL)
        yield self.warning("Over budget: prefill_tokens=", EventKind.BUDGET_FULL)
        yield self.warning("Shard complete standard error output", EventKind.CRASH)
        yield self.warning("Model is overloaded", EventKind.FRONTEND_FULL)
        yield self.warning("no permits available", EventKind.FRONTEND_FULL)

    def _read_request(self, record: Record) -> bool:
        if _TIME.match(record.text[:_LONGEST_TIME].replace(GAP, "")) is None:
            return False
        times_s: dict[str, float] = {}
        own_line = record.before[-record.column :] if record.column else ""
        for text in (record.text[:_LONGEST_TIME], own_line, record.before[-60:], record.text[:_NEARBY]):
            for name, value, unit in _TIME.findall(text.replace(GAP, "")):
                times_s.setdefault(name, float(value) * _UNITS_S[unit])
        queue_s, inference_s = times_s["queue"], times_s.get("inference")
        stages = self.collector.track(self.server, record.host).log.stages
        if inference_s is not None:
            self._add_sample(record, queue_s, inference_s)
        validation_s = times_s.get("validation", 0.0)
        whole_s = None if inference_s is None else validation_s + queue_s + inference_s
        for name, role, knob, waited_s, total_s in (
            ("validation", Role.FRONTEND, "--validation-workers", validation_s, validation_s),
            ("the queue", Role.ENGINE, None, queue_s, None if whole_s is None else whole_s - validation_s),
            ("the request", Role.WHOLE, None, None, whole_s),
        ):
            stage = stages.setdefault(name, Stage(name=name, role=role, line=record.line, knob=knob))
            if waited_s is not None:
                stage.queue_s = (stage.queue_s or 0) + waited_s
            if total_s is not None:
                stage.total_s = (stage.total_s or 0) + total_s
        return True

    def _add_sample(self, record: Record, queue_s: float, inference_s: float) -> None:
        """TGI logs no batch. Each request's times show that it ran or waited as earlier ones ended."""
        if record.time_s is None:
            return
        ends = self._ends.setdefault(record.host, deque(maxlen=_MOST_OVERLAPPING))
        started_s = record.time_s - inference_s
        for earlier in reversed(ends):
            if earlier.time_s is None or earlier.time_s <= started_s - queue_s:
                break
            # Times are rounded, and a request that takes another's place starts just after that one ends.
            if earlier.time_s > started_s + _BRIEF_WAIT * min(inference_s, 1):
                earlier.scheduled += 1
            elif queue_s > _BRIEF_WAIT * inference_s:
                earlier.waiting = (earlier.waiting or 0) + 1
        ends.append(Sample(line=record.line, time_s=record.time_s, scheduled=1, waiting=0))
        if found := _TOKEN_TIME.search(record.text[:_NEARBY].replace(GAP, "")):
            ends[-1].step_ms = 1e3 * float(found[1]) * _UNITS_S[found[2]]
        log = self.collector.add(self.server, record.host, "", ends[-1]).log
        log.partial = True
