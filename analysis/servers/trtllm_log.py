"""TensorRT-LLM itself: start-up lines, the PyTorch backend's iteration line, and the iteration statistics."""

import re
from collections.abc import Iterator

from batchscope.analysis.formats import prefixes
from batchscope.analysis.formats.fields import Fields, share, step_tokens
from batchscope.analysis.formats.log_reader import VERSION, LogReader
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.skim import GAUGE_RUN
from batchscope.records.choices import Policy
from batchscope.records.server_log import EventKind, Sample, ServerKind

_ITERATION = pattern(r"iter = (\d{1,15}), global_rank")
_SECTION = r"{}BatchingStats:\{{([^{{}}]*\}}?)"
_LONGEST_OBJECT = 8192


class TrtllmStartReader(LogReader):
    """The C++ runtime's lines. Triton's backend and trtllm-serve both print them."""

    server = ServerKind.TRITON

    def markers(self) -> Iterator[Marker]:
        yield self.setting("TRTGptModel maxNumSequences:", "<max_batch_size>")
        yield self.setting("TRTGptModel maxBatchSize:", "<max_batch_size>")
        yield self.setting("TRTGptModel maxSequenceLen:", "<max_seq_len>")
        yield self.setting("TRTGptModel maxInputLen:", "<max_input_len>")
        yield self.setting("TRTGptModel maxNumTokens:", "<max_num_tokens>")
        policies = "|".join(policy.name for policy in Policy)
        yield self.setting("Capacity Scheduler Policy:", f"(?P<policy>{policies})")
        yield self.setting("Context Chunking Scheduler Policy: None", chunked_prefill=False)
        yield self.setting("Context Chunking Scheduler Policy: FIRST", chunked_prefill=True)
        yield self.setting("Number of blocks in KV cache primary pool:", "<kv_blocks>")
        yield self.setting("Number of tokens per block:", "<tokens_per_block>")
        yield self.setting("for max tokens in paged KV cache (", r"<kv_tokens>\)")
        yield self.setting("[INFO] Using", "<kv_tokens> (?:total )?tokens in paged KV cache")
        yield self.setting("tokens per block=", "<tokens_per_block>, primary blocks=<kv_blocks>")
        yield self.setting("TensorRT-LLM version:", f"(?P<version>{VERSION})", any_time=True)


class TrtllmReader(LogReader):
    server = ServerKind.TRTLLM

    def markers(self) -> Iterator[Marker]:
        yield Marker("iter =", self._read_line, run=GAUGE_RUN)
        yield Marker("numActiveRequests:", self._read_statistics, in_object=True, run=GAUGE_RUN)
        yield self.setting(
            "max_seq_len=",
            "<max_seq_len>, max_num_requests=<max_batch_size>, max_num_tokens=<max_num_tokens>",
        )
        yield self.warning("Hang detected after", EventKind.HANG)
        yield self.warning("Error in event loop:", EventKind.CRASH)

    def _read_line(self, record: Record) -> bool:
        if (found := record.match(_ITERATION)) is None:
            return False
        fields = Fields(record)
        context, context_tokens = fields.count("num_ctx_requests"), fields.count("num_ctx_tokens")
        scheduled, padded = fields.count("num_scheduled_requests"), fields.count("num_generation_tokens")
        if scheduled is None and context is not None and padded is not None:
            scheduled = context + padded  # the oldest lines have no better count
        if scheduled is None:
            return False
        elapsed_s, active = fields.number("elapsed_time", "s"), fields.count("num_active")
        sample = Sample(
            line=record.line,
            iteration=int(found[1]),
            time_s=record.time_s,
            scheduled=scheduled,
            waiting=None if active is None else max(0, active - scheduled),
            kv_usage=share(fields.number("kv_cache_util"), 1),
            tokens=step_tokens(scheduled, context, context_tokens),
            context_requests=context,
            context_tokens=context_tokens,
            step_ms=fields.number("host_step_time", "ms") if elapsed_s is None else elapsed_s * 1e3,
            device_ms=fields.number("prev_device_step_time", "ms"),
        )
        track = self.collector.add(self.server, record.host, "", sample)
        track.log.counts_queue = False
        return True

    def _read_statistics(self, record: Record) -> bool:
        whole = Fields(record, most=_LONGEST_OBJECT)
        in_flight, static = (_section(record, name) for name in ("inflight", "static"))
        batch = in_flight or static  # the PyTorch backend gives both, and fills only the first
        active = whole.count("numActiveRequests")
        scheduled = batch.count("numScheduledRequests") if batch else None
        if batch is None or active is None or scheduled is None:
            return False
        pool = _object_after(record, r"(?<!cross)kvCacheStats:\{([^{}]*\}?)") or batch
        context, context_tokens = batch.count("numContextRequests"), batch.count("numCtxTokens")
        queued, blocks = whole.count("numQueuedRequests"), pool.count("maxNumBlocks")
        sample = Sample(
            line=record.line,
            iteration=whole.count("iter"),
            time_s=prefixes.last_time_s(whole.text("timestamp") or ""),
            scheduled=scheduled,
            waiting=max(0, active - scheduled) + (queued or 0),
            paused=batch.count("numPausedRequests"),
            kv_usage=share(pool.count("usedNumBlocks"), blocks),
            tokens=step_tokens(scheduled, context, context_tokens),
            context_requests=context,
            context_tokens=context_tokens,
            step_ms=whole.number("iterLatencyMS") or None,
            micro_batch=batch.count("microBatchId"),
        )
        cap = whole.count("maxNumActiveRequests") or whole.count("maxBatchSizeStatic")
        stated = {
            "max_batch_size": cap or None,
            "max_num_tokens": whole.count("maxNumTokensStatic") or None,
            "kv_blocks": blocks or None,
            "tokens_per_block": pool.count("tokensPerBlock") or None,
            "policy": None if in_flight else Policy.STATIC_BATCH,
        }
        track = self.collector.add(self.server, record.host, "", sample, stated)
        track.log.counts_queue = queued is not None
        return True


def _section(record: Record, name: str) -> Fields | None:
    return _object_after(record, _SECTION.format(name))


def _object_after(record: Record, expression: str) -> Fields | None:
    found = re.search(expression, record.text)
    return Fields(record, start=found.start(1), most=len(found[1])) if found else None
