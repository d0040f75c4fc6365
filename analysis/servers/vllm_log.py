"""vLLM, old engine and new: the periodic line, the per-step line, start-up lines and warnings."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from batchscope.analysis.formats import prefixes
from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import NUMBER, Fields, share
from batchscope.analysis.formats.log_reader import VERSION, LogReader
from batchscope.analysis.formats.options import Options
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.skim import GAUGE_RUN
from batchscope.records.server_log import Event, EventKind, Sample, ServerKind
from batchscope.records.server_settings import Origin, Precedence

_ENGINE = pattern(r"(?:Engine (\d{3})|\d Engines Aggregated):$")
_KV_USAGE = pattern(rf"KV cache us(?:age|ed):({NUMBER})%")  # the first is the device's, whatever its name
_STEP = pattern(
    r"Iteration\((\d{1,15})\):(\d{1,9}) context requests,(\d{1,9}) context tokens,"
    rf"(\d{{1,9}}) generation requests,(\d{{1,9}}) generation tokens(?:,iteration elapsed time:({NUMBER})ms)?"
    rf"(?:,\w{{1,8}} KV cache usage:({NUMBER})%)?"
)
_KV_FETCH = pattern(r"waiting to start,(\d{1,9}) in progress")
_HIT_RATE = pattern(rf",Prefix cache hit rate:({NUMBER})%")
_ACCEPTANCE = pattern(
    rf"Mean acceptance length:({NUMBER}),(?:.{{0,300}}?acceptance rate:((?:[\d.]{{1,8}},){{1,64}}))?"
)
_TRANSFER = pattern(rf"Avg xfer time \(ms\)=({NUMBER}),")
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

    def __init__(self, collector: Collector, options: Options) -> None:
        super().__init__(collector, options)
        self._preemptions: dict[str, int] = {}  # by host, as last warned of

    def markers(self) -> Iterator[Marker]:
        for words in (_PYTHON, _RUST):
            yield Marker(
                f"{words.prompt_rate}:", functools.partial(self._read_periodic, words), run=GAUGE_RUN
            )
        yield Marker("Iteration(", self._read_step, run=GAUGE_RUN)
        yield Marker("Mean acceptance length:", self._read_acceptance, run=GAUGE_RUN)
        yield self.setting("Total CPU offloaded parameters:", r"(?P<offloaded_gib>[\d.]{1,9})")
        yield Marker("Avg xfer time (ms)=", self._read_transfer, run=GAUGE_RUN)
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
        yield self.setting(
            "Overriding num_gpu_blocks=", "<kv_blocks_uncapped> with num_gpu_blocks_override=<kv_blocks>"
        )
        yield self.setting("Maximum concurrency for", "<max_seq_len> tokens per request")
        yield self.setting(
            "Chunked prefill is enabled with max_num_batched_tokens=",
            "<max_num_tokens>",
            chunked_prefill=True,
        )
        for banner in ("vLLM API server version", "vLLM server version", "LLM engine (v"):
            yield self.setting(banner, f"(?P<version>{VERSION})")
        yield self.dump("non-default args:", Precedence.ASKED, launched=True)
        yield self.dump("--args-json {", Precedence.ASKED, launched=True)  # of the Rust front end
        yield self.dump("args: Namespace(", Precedence.ASKED, launched=True)
        # A platform with no graphs logs them as off too.
        yield self.dump("with config: model=", Precedence.LOGGED, without="graphs_off_by")
        for call in ("= LLM(", "EngineArgs("):  # in a user's own script
            yield self.dump(call, Precedence.ASKED)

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
            deferred=deferred,
            transferring=int(fetch[1]) if (fetch := _KV_FETCH.search(record.text, 0, _LINE_LENGTH)) else None,
            hit_rate=share(float(hits[1]), 100)
            if (hits := _HIT_RATE.search(record.text, 0, _LINE_LENGTH))
            else None,
            kv_usage=share(float(usage[1]), 100) if usage else None,
            prompt_tokens_per_s=fields.number(words.prompt_rate, words.rate_unit),
            output_tokens_per_s=fields.number(words.output_rate, words.rate_unit),
        )
        track = self.collector.add(self.server, record.host, _engine(record), sample)
        if swapped is None and track.log.settings.chunked_prefill is None:
            remark = "the default of vLLM's V1 engine, whose line is at"
            origin = Origin(self.collector.origin(record.line).place, Precedence.DEFAULT, remark)
            track.log.settings.state("chunked_prefill", True, origin)
        return True

    def _read_acceptance(self, record: Record) -> bool:
        """It follows the periodic line of the same interval."""
        if (found := record.match(_ACCEPTANCE)) is None:
            return False
        track = self.collector.track(self.server, record.host)
        if track.last:
            track.last.accepted_length = float(found[1]) or None
        if found[2]:  # a rate for each draft token
            track.log.settings.state("draft_tokens", found[2].count(","), self.collector.origin(record.line))
        return True

    def _read_transfer(self, record: Record) -> bool:
        """The decode side fetches the KV, and so is the one that times it."""
        if (found := record.match(_TRANSFER)) is None:
            return False
        track = self.collector.track(self.server, record.host)
        if track.last:
            track.last.transfer_ms = float(found[1])
        track.log.settings.state("phase", "decode", self.collector.origin(record.line))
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
