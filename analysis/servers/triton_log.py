"""Triton with the TensorRT-LLM backend: the iteration line, plain or escaped, and its configs as JSON."""

from collections.abc import Iterator, Mapping

from batchscope.analysis.formats import prefixes
from batchscope.analysis.formats.fields import Fields, share, step_tokens
from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.options import ENGINE_LIMITS, Options, count
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.skim import GAUGE_RUN
from batchscope.analysis.formats.track import Track
from batchscope.records import triton
from batchscope.records.choices import Policy
from batchscope.records.server_log import Sample, ServerKind
from batchscope.records.server_settings import Precedence

_TERMINATED = "Terminated Requests"  # 0.8's name for paused ones
LIMIT_KEYS = (triton.MAX_REQUESTS, triton.MAX_BLOCKS, triton.TOKENS_PER_BLOCK)
KEYS = (
    *LIMIT_KEYS,
    triton.ACTIVE,
    triton.ITERATION,
    triton.SCHEDULED,
    triton.CONTEXT,
    triton.CONTEXT_TOKENS,
    triton.PAUSED,
    _TERMINATED,
    triton.MICRO_BATCH,
    triton.USED_BLOCKS,
    triton.FREE_BLOCKS,
    triton.EMPTY_SLOTS,
    triton.GENERATION_TOKENS,
)
BUILD_OPTIONS = Options([*ENGINE_LIMITS, ("max_input_len", "max_input_len", count)])
Counts = Mapping[str, int | None]
_PARAMETER = pattern(r"(\w+):\{string_value:([\w.]{1,64})\}")
_WHOLE_TIMESTAMP = pattern(r".{18,20}(?<!\.)|.{18,20}\.\d{6}")


class TritonReader(LogReader):
    server = ServerKind.TRITON

    def markers(self) -> Iterator[Marker]:
        yield Marker(triton.ACTIVE, self._read_iteration, in_object=True, run=GAUGE_RUN)
        yield Marker("build_config:{", self._read_engine_config)
        yield Marker("builder_config:{", self._read_engine_config)
        for name in sorted(self.options.names):
            yield Marker(f"{name}:{{string_value:", self._read_parameter)
        yield self.setting(
            "The batch scheduler policy will be set to guaranteed_no_evict", policy=Policy.GUARANTEED_NO_EVICT
        )
        yield self.setting("TrtGptModelType::V1 is deprecated", policy=Policy.STATIC_BATCH)

    def add(self, host: str, sample: Sample, counts: Counts, *, simulated: bool) -> Track:
        lockstep = any(counts.get(key) is not None for key in (triton.EMPTY_SLOTS, triton.GENERATION_TOKENS))
        stated = {
            "max_batch_size": counts.get(triton.MAX_REQUESTS) or None,
            "kv_blocks": counts.get(triton.MAX_BLOCKS) or None,
            "tokens_per_block": counts.get(triton.TOKENS_PER_BLOCK) or None,
            "policy": Policy.STATIC_BATCH if lockstep else None,
        }
        track = self.collector.add(self.server, host, "", sample, stated)
        track.log.counts_queue = False
        track.log.simulated |= simulated
        return track

    def _read_iteration(self, record: Record) -> bool:
        fields = Fields(record)
        counts = {key: fields.count(key) for key in KEYS}
        stamp = fields.text(triton.TIMESTAMP) or ""
        time_s = prefixes.last_time_s(stamp) if _WHOLE_TIMESTAMP.fullmatch(stamp) else None
        if (sample := build_sample(counts, record.line, time_s)) is None:
            return False
        self.add(record.host, sample, counts, simulated=bool(fields.flag(triton.SIMULATED)))
        return True

    def _read_engine_config(self, record: Record) -> bool:
        values, record.length = BUILD_OPTIONS.read_dump(record.text)
        if "paged_kv_cache:false" in record.text or "kv_cache_type:CONTINUOUS" in record.text:
            values["policy"] = Policy.STATIC_BATCH  # in-flight batching needs a paged cache
        return self.collector.state(self.server, record.host, values, self.collector.origin(record.line))

    def _read_parameter(self, record: Record) -> bool:
        if (found := record.match(_PARAMETER)) is None:
            return False
        values = {setting: value for _, setting, value in self.options.read({found[1]: found[2]})}
        origin = self.collector.origin(record.line, Precedence.ASKED)
        return self.collector.state(self.server, record.host, values, origin)


def build_sample(counts: Counts, line: int, time_s: float | None) -> Sample | None:
    active, scheduled = counts.get(triton.ACTIVE), counts.get(triton.SCHEDULED)
    if active is None or scheduled is None:
        return None
    context, context_tokens = counts.get(triton.CONTEXT), counts.get(triton.CONTEXT_TOKENS)
    used, total = counts.get(triton.USED_BLOCKS), counts.get(triton.MAX_BLOCKS)
    if used is None and total and (free := counts.get(triton.FREE_BLOCKS)) is not None:
        used = total - free
    return Sample(
        line=line,
        iteration=counts.get(triton.ITERATION),
        time_s=time_s,
        scheduled=scheduled,
        waiting=max(0, active - scheduled),  # active is counted after finished requests have left
        paused=counts.get(triton.PAUSED) or counts.get(_TERMINATED) or counts.get(triton.PAUSED),
        kv_usage=share(used, total),
        tokens=step_tokens(scheduled, context, context_tokens),
        context_requests=context,
        context_tokens=context_tokens,
        micro_batch=counts.get(triton.MICRO_BATCH),
    )
