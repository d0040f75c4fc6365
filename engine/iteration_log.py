"""Write each step to a file, as our own JSON line or as Triton's."""

import contextlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Self

import msgspec

from batchscope.errors import InputError
from batchscope.records import triton
from batchscope.records.choices import LogFormat
from batchscope.records.iteration import ITERATION_LOG_VERSION, EngineInfo, Iteration, IterationLogHeader
from batchscope.records.stored import append_whole


class IterationLog:
    def __init__(self, stream: FileIO, log_format: LogFormat) -> None:
        self._stream = stream
        self._format = log_format

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, log_format: LogFormat) -> Iterator[Self]:
        """Appends, so that an earlier start's log is kept; unbuffered, so that it can be read live."""
        try:
            stream = path.open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"Cannot write the iteration log {path}: {error.strerror}.") from error
        with stream:
            yield cls(stream, log_format)

    def begin(self, info: EngineInfo) -> None:
        if self._format is LogFormat.JSONL:
            header = IterationLogHeader(batchscope_iteration_log=ITERATION_LOG_VERSION, engine=info)
            self._write_line(msgspec.json.encode(header))

    def write(self, iteration: Iteration) -> None:
        as_json = self._format is LogFormat.JSONL
        self._write_line(msgspec.json.encode(iteration) if as_json else triton_line(iteration).encode())

    def _write_line(self, line: bytes) -> None:
        try:
            append_whole(self._stream, line + b"\n")
        except OSError as error:
            raise InputError(f"Cannot write the iteration log: {error.strerror}.") from error


def triton_line(iteration: Iteration) -> str:
    """The line of `tritonserver --log-verbose=1`, in the escaped form of containers from 24.05 on."""
    ended = datetime.fromtimestamp(iteration.start_s + iteration.step_ms / 1e3, UTC)
    fields: dict[str, object] = {
        # Triton's count leaves out the requests that queue beyond the cap.
        triton.ACTIVE: min(iteration.active_requests, iteration.max_batch_size),
        triton.ITERATION: iteration.iteration,
        triton.MAX_REQUESTS: iteration.max_batch_size,
        triton.TIMESTAMP: ended.strftime(triton.TIMESTAMP_FORMAT),
        triton.CONTEXT: iteration.context_requests,
        triton.GENERATION: iteration.generation_requests,
        triton.MICRO_BATCH: 0,
        triton.PAUSED: iteration.paused_requests,
        triton.SCHEDULED: iteration.scheduled_requests,
        triton.CONTEXT_TOKENS: iteration.context_tokens,
        triton.FREE_BLOCKS: iteration.kv_blocks_free,
        triton.MAX_BLOCKS: iteration.kv_blocks_free + iteration.kv_blocks_used,
        triton.TOKENS_PER_BLOCK: iteration.tokens_per_block,
        triton.USED_BLOCKS: iteration.kv_blocks_used,
    }
    if iteration.simulated:
        fields[triton.SIMULATED] = True
    message = json.dumps(fields, separators=(",", ":"))
    return f"I{ended:%m%d %H:%M:%S.%f} 1 model_instance_state.cc:0] {json.dumps(message)}"
