"""vLLM, old engine and new: the periodic line, the per-step line, start-up lines and warnings."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from batchscope.analysis.readers import prefixes
from batchscope.analysis.readers.collector import Collector
from batchscope.analysis.readers.fields import NUMBER, Fields, share
from batchscope.analysis.readers.logs.base import VERSION, LogReader
from batchscope.analysis.readers.scanner import Marker, Record, pattern
from batchscope.records.server_log import Event, EventKind, Sample, ServerKind
from batchscope.records.server_settings import Authority, Origin

_ENGINE = pattern(r"(?:Engine (\d{3})|\d Engines Aggregated):$")
_KV_USAGE = pattern(rf"KV cache us(?:age|ed):({NUMBER})%")  # the first is the device's, whatever its name
_STEP = pattern(
    r"Iteration\((\d{1,15})\):(\d{1,9}) context requests,(\d{1,9}) context tokens,"
    rf"(\d{{1,9}}) generation requests,(\d{{1,9}}) generation tokens(?:,iteration elapsed time:({NUMBER})ms)?"
    rf"(?:,\w{{1,8}} KV cache usage:({NUMBER})%)?"
)
_PREEMPTIONS = pattern(r".{0,400}?total_num_cumulative_preemption=(\d{1,12})")
_LINE_LENGTH = 400


class _Words(NamedTuple):
    """Of one front end's periodic line."""

    prompt_rate: str
    output_rate: str
    rate_unit: str
    running: str
    count_unit: str


_PYTHON = _Words("Avg prompt throughput", "Avg generation throughput", "tokens/s", "Running", "reqs")
_RUST = _Words("Avg prompt tput", "Avg generation tput", "toks/s", "Reqs Running", "")


class VllmReader(LogReader):
    server = ServerKind.VLLM

    def __init__(self, collector: Collector) -> None:
        super().__init__(collector)
        self._preemptions: dict[str, int] = {}  # by host, as last warned of

    def markers(self) -> Iterator[Marker]:
        for words in (_PYTHON, _RUST):
            yield Marker(f"{words.prompt_rate}:", functools.partial(self._read_periodic, words))
        yield Marker("Iteration(", self._read_step)
        yield Marker("is preempted by", self._read_preemption)
        for hang in (
            "No available shared memory broadcast block found",
            "Engine iteration timed out",
            "RPC call to execute_model timed out",
            "RPC call to sample_tokens timed out",
        ):
            yield self.warning(hang, EventKind.HANG)
        for crash in ("EngineDeadError", "EngineCore encountered a fatal error"):
            yield self.warning(crash, EventKind.CRASH)
        yield self.warning("Aborted due to the lack of CPU swap space", EventKind.POOL_FULL)
        for device in ("GPU", "cuda", "CUDA", "rocm", "npu", "hpu", "xpu", "cpu"):
            yield self.setting(f"# {device} blocks:", "<kv_blocks>,")
        yield self.setting("Free memory on device (", r"[\d.]{1,9}/<device_gib>")
        yield self.setting("KV cache size:", "<kv_tokens> tokens")
        yield self.setting("Maximum concurrency for", "<max_seq_len> tokens per request")
        yield self.setting(
            "Chunked prefill is enabled with max_num_batched_tokens=",
            "<max_num_tokens>",
            chunked_prefill=True,
        )
        for banner in ("vLLM API server version", "vLLM server version", "LLM engine (v"):
            yield self.setting(banner, f"(?P<version>{VERSION})")
        yield self.dump("non-default args:", Authority.ASKED, launched=True)
        yield self.dump("--args-json {", Authority.ASKED, launched=True)  # of the Rust front end
        yield self.dump("args: Namespace(", Authority.ASKED, launched=True)
        # A platform with no graphs logs them as off too.
        yield self.dump("with config: model=", Authority.LOGGED, without="graphs_off_by")
        for call in ("= LLM(", "EngineArgs("):  # in a user's own script
            yield self.dump(call, Authority.ASKED)

    def _read_periodic(self, words: _Words, record: Record) -> bool:
        fields = Fields(record, most=_LINE_LENGTH)
        running = fields.count(words.running, words.count_unit)
        waiting = fields.count("Waiting", words.count_unit)
        waiting = fields.count("Pending", "reqs") if waiting is None else waiting
        if running is None or waiting is None:
            return False
        swapped, deferred = fields.count("Swapped", "reqs"), fields.count("Deferred", words.count_unit)
        usage = _KV_USAGE.search(record.text, 0, _LINE_LENGTH)
        record.length = max(record.length, usage.end() if usage else 0)
        sample = Sample(
            line=record.line,
            time_s=record.time_s,
            scheduled=running,
            waiting=waiting + (swapped or 0),
            paused=fields.count("Preemptions"),
            swapped=swapped,
            kv_usage=share(float(usage[1]), 100) if usage else None,
            prompt_tokens_per_s=fields.number(words.prompt_rate, words.rate_unit),
            output_tokens_per_s=fields.number(words.output_rate, words.rate_unit),
        )
        track = self.collector.add(self.server, record.host, _engine(record), sample)
        if swapped is None and track.log.settings.chunked_prefill is None:
            remark = "the default of vLLM's V1 engine, whose line is at"
            origin = Origin(self.collector.origin(record.line).place, Authority.DEFAULT, remark)
            track.log.settings.state("chunked_prefill", True, origin)
        if deferred and not track.log.notes:
            track.log.notes.append(
                f"{self.collector.source}:{record.line} counts {deferred:,} of the waiting requests "
                "as deferred: "
                "those wait for an adapter, a grammar or a KV transfer, not for room"
            )
        return True

    def _read_step(self, record: Record) -> bool:
        if (found := record.match(_STEP)) is None:
            return False
        iteration, context, context_tokens, generation, generation_tokens = map(int, found.groups()[:5])
        engine = _engine(record)
        # The line has no queue, so the last periodic line's stands in.
        last = self.collector.track(self.server, record.host, engine).last
        sample = Sample(
            line=record.line,
            iteration=iteration,
            time_s=record.time_s,
            scheduled=context + generation,
            waiting=last.waiting if last else None,
            kv_usage=share(float(found[7]), 100) if found[7] else None,
            tokens=context_tokens + generation_tokens,
            context_requests=context,
            context_tokens=context_tokens,
            step_ms=float(found[6]) if found[6] else None,
        )
        self.collector.add(self.server, record.host, engine, sample)
        return True

    def _read_preemption(self, record: Record) -> bool:
        """It is printed once in 50 preemptions, with the total."""
        found, before = record.match(_PREEMPTIONS), self._preemptions.get(record.host, 0)
        total = self._preemptions[record.host] = int(found[1]) if found else before + 1
        if total != before:  # else another rank's copy
            count = total - before if total > before else total
            event = Event(kind=EventKind.EVICTED, line=record.line, count=count)
            self.collector.warn(self.server, record.host, event)
        return True


def _engine(record: Record) -> str:
    found = _ENGINE.search(record.before)
    number = f"engine {int(found[1])}" if found and found[1] and int(found[1]) else ""
    return " ".join(filter(None, (prefixes.process(record.before), number)))
