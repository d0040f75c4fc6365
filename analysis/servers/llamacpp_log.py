"""llama.cpp's server: slot events, start-up lines, KV warnings, /slots and /props."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import NUMBER, Fields
from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.normalize import GAP
from batchscope.analysis.formats.options import Options
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.skim import REQUEST_RUN
from batchscope.records.server_log import EventKind, Sample, ServerKind
from batchscope.records.server_settings import Origin, Precedence

_SLOT = pattern(r"id(\d{1,4})\|task(\d{1,12})\|$|id_slot[=:](\d{1,4}),? id_task[=:](\d{1,12})")
_EVAL = pattern(rf"eval time=({NUMBER}) ms/(\d{{1,9}})(?:tokens|runs)")
_PROMPT = pattern(r"new prompt,.{0,80}?(?:n_prompt_tokens|task\.n_tokens)=(\d{1,9})")
_DRAFTS = pattern(r"draft acceptance[^(]{0,40}\((\d{1,9}) accepted/(\d{1,9}) generated")
_PROGRESS = pattern(r"prompt processing(?: progress)?,(?:n_past=\d+,)?n_tokens=(\d{1,9}),")
_MOST_OVERTAKING = 1024
_MOST_TURNS, _TURN_GROWTH, _MOST_OF_THEM = 100, 1.25, 0.75
_LONGEST_SLOT = 1 << 15


@dataclass
class _Slots:
    tasks: dict[int, int] = field(default_factory=dict)  # of the busy slots
    generated: int = 0  # by the request whose timings were printed last
    timed: Sample | None = None  # its figures, which versions print before its release or after
    computed: int = 0  # of its prompt's tokens
    prompts: dict[int, tuple[int, int]] = field(default_factory=dict)  # by task: its tokens, and all so far
    prompt_tokens: int = 0
    task: int | None = None  # of the last line that named one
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
        self._turns: list[tuple[int, int]] = []  # a prompt's tokens that the last may share, and all of them
        self._context = 0  # of the last request, as it ended

    def markers(self) -> Iterator[Marker]:
        yield self.setting("n_parallel is set to auto", kv_shared_by_slots=True)
        yield Marker("processing task", self._read_launch, run=REQUEST_RUN)
        yield Marker("n_decoded =", self._read_activity, run=REQUEST_RUN)
        yield Marker("new prompt,", self._read_prompt, run=REQUEST_RUN)
        yield Marker("prompt processing", self._read_prefill, run=REQUEST_RUN)
        yield Marker("eval time =", self._read_timing, run=REQUEST_RUN)
        yield Marker("draft acceptance", self._read_draft, run=REQUEST_RUN)
        for release in ("stop processing:", "slot released"):
            yield Marker(release, self._read_release, run=REQUEST_RUN)
        yield Marker("all slots are idle", self._read_idle, run=REQUEST_RUN)
        for deferral in ("no slot is available, defer task", "requested slot is unavailable, defer task"):
            yield Marker(deferral, self._read_deferral, run=REQUEST_RUN)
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
            if slots.unreported and (slots.tasks or slots.timed):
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

    def _read_prompt(self, record: Record) -> bool:
        if (task := self._occupy(record)) is None:
            return False
        if found := record.match(_PROMPT):
            slots, tokens = self._slots[record.host], int(found[1])
            slots.prompt_tokens += tokens
            slots.prompts = {
                each: slots.prompts[each] for each in slots.prompts.keys() & slots.tasks.values()
            }
            slots.prompts[task] = tokens, slots.prompt_tokens
            self._note_turn(record, tokens)
        return True

    def _note_turn(self, record: Record, tokens: int) -> None:
        """Prompts that keep being a little longer than the last request are the turns of a conversation."""
        if self._context and len(self._turns) < _MOST_TURNS:
            self._turns.append(
                (self._context * (self._context <= tokens <= _TURN_GROWTH * self._context), tokens)
            )
        shared = [each for each in self._turns if each[0]]
        is_conversation = len(shared) > 1 and len(shared) >= _MOST_OF_THEM * len(self._turns)
        settings = self.collector.settings(self.server, record.host)
        for name in ("shared_tokens", "prompt_tokens"):
            settings.forget(name)
        if is_conversation:
            origin = Origin(self.collector.origin(record.line).place, Precedence.ASKED, "as prompts grow at")
            settings.state("shared_tokens", shared[-1][0], origin)
            settings.state("prompt_tokens", shared[-1][1] - shared[-1][0] or 1, origin)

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
        """A request's mean step, with the prompts of others that came during its life."""
        if (found := record.match(_EVAL)) is None:
            return False
        slots, took_ms, tokens = self._slots.setdefault(record.host, _Slots()), float(found[1]), int(found[2])
        if record.before.endswith("prompt"):
            if slots.timed and slots.unreported:  # no release was pasted
                self._add_sample(slots.unreported)
            slots.generated, slots.computed = 0, tokens
            named = _SLOT.search(record.before.removesuffix("prompt")[-40:])
            slots.task = int(named[2] or named[4]) if named else slots.task
            return True
        slots.generated = tokens
        if not (took_ms and tokens > 1):
            return True
        prompt, until_then = slots.prompts.get(slots.task or 0, (0, slots.prompt_tokens))
        self._context = prompt and prompt + tokens // 2  # a client may drop the reasoning
        timed = Sample(line=record.line, scheduled=1, step_ms=took_ms / tokens, context_tokens=slots.computed)
        timed.cached_tokens = max(0, prompt - slots.computed) if prompt else None
        timed.prompt_tokens_per_s = 1e3 * (slots.prompt_tokens - until_then) / took_ms
        released = slots.releases[-1][1] if slots.releases else None
        if released and released.step_ms is None and slots.task not in slots.tasks.values():
            _with_timings(released, timed)
        else:
            slots.timed, slots.unreported = timed, record
        return True

    def _read_draft(self, record: Record) -> bool:
        self._drafts = True  # a step then yields several tokens, so tokens no longer count steps
        slots, found = self._slots.setdefault(record.host, _Slots()), record.match(_DRAFTS)
        sample = slots.timed or (slots.releases[-1][1] if slots.releases else None)
        if found and sample and sample.step_ms and (steps := slots.generated - int(found[1])) > 0:
            sample.accepted_length = slots.generated / steps
            sample.step_ms *= sample.accepted_length
            drafts = {"draft_tokens": round(int(found[2]) / steps) or None}
            self.collector.state(self.server, record.host, drafts, self.collector.origin(record.line))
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
        slots = self._slots.setdefault(record.host, _Slots())
        unreported = slots.unreported if slots.timed else None
        self._slots[record.host] = _Slots(timed=slots.timed, unreported=unreported)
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
        slots.tasks[slot], slots.unreported, slots.task = task, record, task
        return task

    def _add_sample(self, record: Record) -> Sample:
        slots = self._slots[record.host]
        slots.unreported = None
        sample = Sample(
            line=record.line, time_s=record.time_s, scheduled=len(slots.tasks), waiting=len(slots.deferred)
        )
        if slots.timed:
            sample, slots.timed = _with_timings(sample, slots.timed), None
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


def _with_timings(sample: Sample, timed: Sample) -> Sample:
    for name in ("step_ms", "context_tokens", "cached_tokens", "prompt_tokens_per_s", "accepted_length"):
        setattr(sample, name, getattr(timed, name))
    sample.scheduled = sample.scheduled or 1
    sample.output_tokens_per_s = 1e3 * sample.scheduled * (timed.accepted_length or 1) / (timed.step_ms or 1)
    return sample
