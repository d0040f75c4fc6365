"""SGLang: prefill and decode lines, start-up lines, retractions and /server_info."""

import re
from collections.abc import Iterator

from batchscope.analysis.formats import prefixes
from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import Fields, share
from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.options import Options, count
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.skim import GAUGE_RUN
from batchscope.records.server_log import Event, EventKind, Sample, ServerKind
from batchscope.records.server_settings import Origin, Precedence

_HEAD = pattern(r"(?:Prefill|Decode) batch(?:\[\d{1,15}\])?[.,]")
_RANKS = pattern(r"((?:[A-Z_]{2,8}\d{1,3}|gpu(?:_id)?=\d{1,3}){1,6})\]$")
_REPLICA = pattern(r"DP(\d+)")
_RETRACTED = pattern(r"#retracted_reqs:(\d{1,9})")
_GRAPH_SIZES = pattern(r"[^\[\]]{0,120}bs=?\[(?:\d{1,6},){0,400}(\d{1,6})\]")
# Hybrid models have several pools, and the fullest one binds.
_USAGES = ("token usage", "full token usage")
_OTHER_USAGE = pattern(r",((?:swa|window(?:_\d{1,9})?) token usage|mamba usage):")
# A disaggregated server's requests wait for room, and for their KV to move, in queues of their own.
_QUEUES = ("#prealloc-req", "#retracted-req")
_TRANSFERS = {"#inflight-req": "prefill", "#transferring-req": "prefill", "#transfer-req": "decode"}
_DECODE_STEPS = 40  # between two lines, by default
_LEAST_SIZING_USAGE = 0.1  # usage has two decimals, so a smaller one sizes the pool too roughly
_LINE_LENGTH = 600


class SglangReader(LogReader):
    server = ServerKind.SGLANG

    def __init__(self, collector: Collector, options: Options) -> None:
        super().__init__(collector, options)
        self._spokesmen: dict[tuple[str, str], str] = {}  # the first rank heard from each engine

    def markers(self) -> Iterator[Marker]:
        yield Marker("Prefill batch", self._read_batch, run=GAUGE_RUN)
        yield Marker("Decode batch", self._read_batch, run=GAUGE_RUN)
        yield Marker("#retracted_reqs:", self._read_retraction)
        for arguments in ("server_args=ServerArgs(", "server_args={"):
            yield self.dump(arguments, Precedence.ASKED, launched=True)
        yield self.dump("max_total_num_tokens=", Precedence.LOGGED)
        yield self.dump("max_total_num_tokens:", Precedence.LOGGED, in_object=True)
        yield self.setting("KV Cache is allocated.", "[^#]{0,40}#tokens:<kv_tokens>,")
        for verb in ("is reset to", "is capped to"):
            yield self.setting(f"Max running requests {verb}", "<max_batch_size>")
            yield self.setting(f"max_running_requests {verb}", "<max_batch_size>")
        for capture in ("Capture cuda graph", "decode CUDA graph begin", "decode CUDA graph end"):
            yield Marker(capture, self._read_graph_sizes)
        yield self.warning("atchdog timeout (", EventKind.HANG)
        yield self.warning("Scheduler hit an exception", EventKind.CRASH)
        for stage in ("Decode", "Prefill"):
            yield self.warning(f"{stage} out of memory. Try to", EventKind.POOL_FULL)

    def _read_batch(self, record: Record) -> bool:
        if (head := record.match(_HEAD)) is None:
            return False
        fields = Fields(record, start=head.end(), most=_LINE_LENGTH)
        running, queued = fields.count("#running-req"), fields.count("#queue-req", may_end_line=True)
        if running is None or queued is None:
            return False
        if (engine := self._engine(record)) is None:
            return True
        usages = [usage for key in _USAGES if (usage := fields.number(key)) is not None]
        keys = _OTHER_USAGE.findall(record.text, 0, _LINE_LENGTH)
        others = {key: usage for key in keys if (usage := fields.number(key)) is not None}
        moving = {
            phase: n
            for key, phase in _TRANSFERS.items()
            if (n := fields.count(key, may_end_line=True)) is not None
        }
        sample = Sample(
            line=record.line,
            time_s=record.time_s,
            scheduled=running,
            waiting=queued + sum(fields.count(key) or 0 for key in _QUEUES) + sum(moving.values()),
            transferring=sum(moving.values()) if moving else None,
            swapped=fields.count("#retracted-req"),
            kv_usage=share(max([*usages, *others.values()], default=None), 1),
        )
        if record.text.startswith("Prefill"):
            # Running requests sit a prefill step out, so all its tokens are prompts'.
            sample.context_requests = fields.count("#new-seq")
            sample.tokens = sample.context_tokens = fields.count("#new-token")
            sample.cached_tokens = fields.count("#cached-token")
            sample.scheduled += sample.context_requests or 0
        else:
            sample.output_tokens_per_s = fields.number("gen throughput (token/s)")
            sample.accepted_length, sample.steps = fields.number("accept len") or None, _DECODE_STEPS
            sample.graph = fields.flag("cuda graph")
        settings = self.collector.add(
            self.server, record.host, engine, sample, {"phase": next(iter(moving), None)}
        ).log.settings
        if sample.waiting and (fullest := max(others, key=others.__getitem__, default=None)):
            pool = "mamba" if fullest.startswith("mamba") else "window"
            is_fullest = others[fullest] > max(usages, default=0)
            settings.state("fullest_pool", pool * is_fullest, self.collector.origin(record.line))
        tokens = fields.count("#token")
        if tokens and usages and usages[0] >= _LEAST_SIZING_USAGE and settings.kv_tokens is None:
            place = self.collector.origin(record.line).place
            remark = f"estimated from {tokens:,} tokens being {usages[0]:.0%} of it at"
            size = int(float(f"{tokens / usages[0]:.2g}"))
            settings.state("kv_tokens", size, Origin(place, Precedence.DEFAULT, remark))
        return True

    def _read_retraction(self, record: Record) -> bool:
        if (found := record.match(_RETRACTED)) is None:
            return False
        if (engine := self._engine(record)) is not None:
            event = Event(kind=EventKind.EVICTED, line=record.line, count=int(found[1]))
            self.collector.warn(self.server, record.host, event, engine)
        return True

    def _read_graph_sizes(self, record: Record) -> bool:
        found = record.match(_GRAPH_SIZES)
        values = {"max_graph_batch_size": count(found[1]) if found else None}
        return self.collector.start_up(self.server, record.host, values, self.collector.origin(record.line))

    def _engine(self, record: Record) -> str | None:
        """Data-parallel ranks are engines of their own. None for any other rank's copy of a line."""
        found = _RANKS.search(record.before, 0, record.before.rfind("]") + 1)
        ranks = re.sub(r"^\d+", "", found[1]) if found else ""
        replica = _REPLICA.search(ranks)
        parts = (prefixes.process(record.before), f"DP{replica[1]}" if replica else "")
        engine = " ".join(filter(None, parts))
        spokesman = self._spokesmen.setdefault((record.host, engine), ranks) if ranks else ranks
        if spokesman != ranks and not re.search(r"(?<!DP)(?<!\d)[1-9]", ranks):  # rank 0 always speaks
            self._spokesmen[record.host, engine] = ranks
        return engine if spokesman == ranks else None
