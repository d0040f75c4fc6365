"""The iteration line of Triton's TensorRT-LLM backend, plain or escaped."""

import contextlib
import re
from datetime import UTC, datetime

from batchscope.analysis.readers.collector import Collector
from batchscope.analysis.readers.objects import LoggedObject
from batchscope.records import triton
from batchscope.records.choices import Policy
from batchscope.records.server_log import Sample, ServerKind, ServerSettings

# A number counts only if something ends it: a line cut in the middle of "128" must not read as 12.
_FIELD = re.compile(r'"([A-Za-z]{1,48})":(\d{1,18}(?=[,}])|true|"[-\d:.]{1,32}")')
_TIMESTAMP = re.compile(r'"(\d\d)-(\d\d)-(\d{4})(\d\d):(\d\d):(\d\d)(?:\.(\d{6}))?"')
# Wrapping adds and drops white space anywhere, and each layer of escaping adds backslashes.
_NOISE = str.maketrans("", "", " \t\xa0\\")


class TritonReader:
    def __init__(self, source: str) -> None:
        self.collector = Collector(source, ServerKind.TRITON, counts_queue=False)
        self._previous: Sample | None = None

    def read(self, record: LoggedObject) -> bool:
        fields = dict(_FIELD.findall(record.text.translate(_NOISE)))

        def field(key: str) -> str:
            return str(fields.get(key.replace(" ", ""), ""))

        def number(key: str) -> int | None:
            return int(value) if (value := field(key)).isdigit() else None

        active, scheduled = number(triton.ACTIVE), number(triton.SCHEDULED)
        if active is None or scheduled is None:
            return False
        time_s, precise = _parse_time(field(triton.TIMESTAMP))
        sample = Sample(
            line=record.line,
            iteration=number(triton.ITERATION),
            time_s=time_s,
            active=max(active, scheduled),  # the count is taken after finished requests have left
            scheduled=scheduled,
            context_requests=number(triton.CONTEXT),
            context_tokens=number(triton.CONTEXT_TOKENS),
            paused=number(triton.PAUSED),
            kv_blocks_used=number(triton.USED_BLOCKS),
        )
        kv_blocks, free = number(triton.MAX_BLOCKS) or None, number(triton.FREE_BLOCKS)
        if sample.kv_blocks_used is None and kv_blocks and free is not None:
            sample.kv_blocks_used = kv_blocks - free
        if precise and self._previous:
            sample.step_ms = _step_ms(self._previous, sample)
        self._previous = sample
        lockstep = field(triton.EMPTY_SLOTS) or field(triton.GENERATION_TOKENS)
        stated = ServerSettings(
            max_batch_size=number(triton.MAX_REQUESTS) or None,
            kv_blocks=kv_blocks,
            tokens_per_block=number(triton.TOKENS_PER_BLOCK) or None,
            policy=Policy.STATIC_BATCH if lockstep else None,
            pipelined=bool(number(triton.MICRO_BATCH)),
        )
        self.collector.add(sample, stated, simulated=field(triton.SIMULATED) == "true")
        return True


def _parse_time(text: str) -> tuple[float | None, bool]:
    """The time, and whether it has microseconds, which came with version 0.12."""
    if match := _TIMESTAMP.fullmatch(text):
        month, day, year, hour, minute, second, microsecond = (int(part or 0) for part in match.groups())
        with contextlib.suppress(ValueError):
            moment = datetime(year, month, day, hour, minute, second, microsecond, UTC)
            return moment.timestamp(), match[7] is not None
    return None, False


def _step_ms(previous: Sample, sample: Sample) -> float | None:
    """The line has no step time. The gap gives it, if a request carried over and so kept the engine busy."""
    if previous.time_s is None or sample.time_s is None or previous.iteration is None:
        return None
    carried_over = sample.context_requests is not None and sample.scheduled > sample.context_requests
    if sample.iteration == previous.iteration + 1 and carried_over and sample.time_s > previous.time_s:
        return (sample.time_s - previous.time_s) * 1e3
    return None
