"""llama.cpp's server: slot events, start-up lines, KV warnings, /slots and /props."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import Fields
from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.normalize import GAP
from batchscope.analysis.formats.options import Options
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.records.server_log import EventKind, Sample, ServerKind

_SLOT = pattern(r"id(\d{1,4})\|task(\d{1,12})\|$|id_slot[=:](\d{1,4}),? id_task[=:](\d{1,12})")
_EVAL = pattern(r"eval time=[\d.]{1,24} ms/(\d{1,9})(?:tokens|runs)")
_PROGRESS = pattern(r"prompt processing(?: progress)?,(?:n_past=\d+,)?n_tokens=(\d{1,9}),")
_MOST_OVERTAKING = 1024
_LONGEST_SLOT = 1 << 15


@dataclass
class _Slots:
    tasks: dict[int, int] = field(default_factory=dict)  # of the busy slots
    generated: int = 0  # by the request whose timings were printed last
    # A sample for each release, with a value that the server's task counter had surely passed by then.
    releases: deque[tuple[int, Sample]] = field(default_factory=lambda: deque(maxlen=_MOST_OVERTAKING))
    deferred: set[int] = field(default_factory=set)
    unreported: Record | None = None  # the last event, if no sample shows it yet
    last_prefill: tuple[int, float | None] | None = None  # its task and time


class LlamacppReader(LogReader):
    server = ServerKind.LLAMACPP

    def __init__(self, collector: Collector, options: Options) -> None:
        super().__init__(collector, options)
        self._slots: dict[str, _Slots] = {}
        self._listed: dict[int, bool] = {}  # a reply of /slots: whether each is busy
        self._listing: Record | None = None
        self._drafts = False

    def markers(self) -> Iterator[Marker]:
        yield self.setting("n_parallel is set to auto", kv_shared_by_slots=True)
        yield Marker("processing task", self._read_launch)
        yield Marker("n_decoded =", self._read_activity)
        yield Marker("new prompt,", self._read_activity)
        yield Marker("prompt processing", self._read_prefill)
        yield Marker("eval time =", self._read_timing)
        yield Marker("draft acceptance", self._read_draft)
        for release in ("stop processing:", "slot released"):
            yield Marker(release, self._read_release)
        yield Marker("all slots are idle", self._read_idle)
        for deferral in ("no slot is available, defer task", "requested slot is unavailable, defer task"):
            yield Marker(deferral, self._read_deferral)
        for full in (
            "failed to find free space in the KV cache",
            "failed to find a memory slot for batch",
            "failed to find KV cache slot",
            "Context size has been exceeded",
            "failed to decode the batch: KV cache is full",
        ):
            yield self.warning(full, EventKind.POOL_FULL)
        yield self.warning("forcing full prompt re-processing", EventKind.PROMPT_REDONE)
        yield self.setting("offloaded", "<gpu_layers>/<layers> layers to GPU")
        yield self.setting("n_slots =", "<max_batch_size>")
        yield self.setting("n_parallel is set to auto, using n_parallel =", "<max_batch_size>")
        yield self.setting("context: n_ctx =", "<kv_tokens>")
        yield self.setting("with_model: n_ctx =", "<kv_tokens>")
        yield self.setting("context: n_batch =", "<max_num_tokens>")
        yield self.setting("total_slots:", r"<max_batch_size>(?:\.0)?[,}]", any_time=True)
        for key in ("is_processing:", ",state:"):
            yield Marker(key, self._read_listed_slot, in_object=True, is_weak=key == ",state:")

    def finish(self) -> None:
        for slots in self._slots.values():
            if slots.unreported and slots.tasks:
                self._add_sample(slots.unreported)
        self._end_listing()

    def _read_launch(self, record: Record) -> bool:
        if (task := self._occupy(record)) is None:
            return False
        # A task is numbered when it arrives, and each decode step takes a number too. So one whose number is
        # below what the counter had reached at a release was waiting then. The log shows no other queue.
        slots = self._slots[record.host]
        for counter, sample in reversed(slots.releases):
            if task >= counter:
                break
            if task not in slots.deferred:
                sample.waiting = (sample.waiting or 0) + 1
        slots.deferred.discard(task)
        return True

    def _read_activity(self, record: Record) -> bool:
        return self._occupy(record) is not None

    def _read_prefill(self, record: Record) -> bool:
        if (found := record.match(_PROGRESS)) is None or (task := self._occupy(record)) is None:
            return False
        slots = self._slots[record.host]
        (earlier, earlier_s), slots.last_prefill = slots.last_prefill or (None, None), (task, record.time_s)
        if earlier == task and earlier_s is not None and record.time_s is not None and int(found[1]):
            sample = self._add_sample(record)
            sample.context_requests, sample.step_ms = 1, max(0.0, record.time_s - earlier_s) * 1e3
        return True

    def _read_timing(self, record: Record) -> bool:
        if found := record.match(_EVAL):
            is_prompt = record.before.endswith("prompt")
            self._slots.setdefault(record.host, _Slots()).generated = 0 if is_prompt else int(found[1])
        return found is not None

    def _read_draft(self, record: Record) -> bool:
        self._drafts = True  # a step then yields several tokens, so tokens no longer count steps
        return True

    def _read_release(self, record: Record) -> bool:
        if (task := self._occupy(record)) is None:
            return False
        slots = self._slots[record.host]
        steps = max(0, slots.generated // (16 if self._drafts else 1) - 2)
        counter = max(task + steps, slots.releases[-1][0] if slots.releases else 0)
        slots.releases.append((counter, self._add_sample(record)))
        slots.tasks = {slot: other for slot, other in slots.tasks.items() if other != task}
        slots.generated = 0
        return True

    def _read_idle(self, record: Record) -> bool:
        self._slots[record.host] = _Slots()
        return True

    def _read_deferral(self, record: Record) -> bool:
        slots = self._slots.setdefault(record.host, _Slots())
        task = Fields(record).count("id_task", may_end_line=True)
        slots.deferred.add(-record.line if task is None else task)
        # With none of their events in sight, the slots are still known to be full.
        sample = self._add_sample(record)
        sample.scheduled = sample.scheduled or 1
        return True

    def _occupy(self, record: Record) -> int | None:
        """Mark the slot that the line names as busy, and give its task."""
        found = _SLOT.search(record.before[-40:]) or _SLOT.search(record.text[:200].replace(GAP, ""))
        if found is None:
            return None
        slot, task = (int(number) for number in found.groups() if number)
        slots = self._slots.setdefault(record.host, _Slots())
        slots.tasks[slot], slots.unreported = task, record
        return task

    def _add_sample(self, record: Record) -> Sample:
        slots = self._slots[record.host]
        slots.unreported = None
        sample = Sample(
            line=record.line, time_s=record.time_s, scheduled=len(slots.tasks), waiting=len(slots.deferred)
        )
        self.collector.add(self.server, record.host, "", sample).log.partial = True
        return sample

    def _read_listed_slot(self, record: Record) -> bool:
        fields = Fields(record, most=_LONGEST_SLOT)
        slot, busy = fields.count("id"), fields.flag("is_processing")
        if busy is None and (state := fields.count("state")) is not None and fields.count("n_ctx"):
            busy = state != 0
        if slot is None or busy is None:
            return False
        if slot in self._listed:
            self._end_listing()
        self._listed[slot], self._listing = busy, self._listing or record
        return True

    def _end_listing(self) -> None:
        if (record := self._listing) is not None:
            sample = Sample(line=record.line, scheduled=sum(self._listed.values()))
            stated = {"max_batch_size": max(self._listed) + 1}
            self.collector.add(self.server, record.host, "/slots", sample, stated).log.counts_queue = False
        self._listed, self._listing = {}, None
