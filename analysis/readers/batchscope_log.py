"""The built-in engine's iteration log."""

import msgspec

from batchscope.analysis.readers.collector import Collector
from batchscope.analysis.readers.objects import LoggedObject
from batchscope.errors import refuse_newer_format
from batchscope.records.choices import Policy
from batchscope.records.iteration import ITERATION_LOG_VERSION, Iteration
from batchscope.records.server_log import Sample, ServerKind, ServerSettings


class _Versioned(msgspec.Struct):
    batchscope_iteration_log: int


class _Memory(msgspec.Struct):
    kv_blocks_uncapped: int


class _Engine(msgspec.Struct):
    memory: _Memory
    policy: Policy
    chunked_prefill: bool
    simulated: bool


class _Header(msgspec.Struct):
    """Only what the rules use, so that a header with its model's name edited out still counts."""

    engine: _Engine


class BatchscopeReader:
    def __init__(self, source: str) -> None:
        self.collector = Collector(source, ServerKind.BATCHSCOPE, counts_queue=True)

    def read(self, record: LoggedObject) -> bool:
        text = record.text[: record.text.rfind("}") + 1]
        if record.num_lines > 1:
            text = "".join(text.split())  # what a wrap added; no value that we use holds a space
        try:
            if "batchscope_iteration_log" in text:
                self._read_header(text, record.line)
            else:
                self._read_step(msgspec.json.decode(text, type=Iteration, strict=False), record.line)
        except (msgspec.DecodeError, RecursionError):
            return False
        return True

    def _read_header(self, text: str, line: int) -> None:
        version = msgspec.json.decode(text, type=_Versioned, strict=False).batchscope_iteration_log
        refuse_newer_format(f"{self.collector.source}:{line}", version, ITERATION_LOG_VERSION)
        info = msgspec.json.decode(text, type=_Header, strict=False).engine
        settings = ServerSettings(
            kv_blocks_uncapped=info.memory.kv_blocks_uncapped,
            policy=info.policy,
            chunked_prefill=info.chunked_prefill,
        )
        self.collector.start(settings, simulated=info.simulated)

    def _read_step(self, step: Iteration, line: int) -> None:
        sample = Sample(
            line=line,
            iteration=step.iteration,
            time_s=step.start_s,
            step_ms=step.step_ms,
            active=step.active_requests,
            scheduled=step.scheduled_requests,
            context_requests=step.context_requests,
            context_tokens=step.context_tokens,
            paused=step.paused_requests,
            kv_blocks_used=step.kv_blocks_used,
            kv_blocks_reserved=step.kv_blocks_reserved,
        )
        stated = ServerSettings(
            max_batch_size=step.max_batch_size or None,
            max_num_tokens=step.max_num_tokens or None,
            kv_blocks=step.kv_blocks_used + step.kv_blocks_free or None,
            tokens_per_block=step.tokens_per_block or None,
        )
        self.collector.add(sample, stated, simulated=step.simulated)
