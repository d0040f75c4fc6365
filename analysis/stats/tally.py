"""A level's requests as columns: a few numbers for each, so that a million take little memory."""

from array import array
from collections import Counter
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from batchscope.records.load import Failure, RequestRecord

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Columns:
    client: Floats
    start_s: Floats
    sent_s: Floats
    first_s: Floats  # of its chunks; NaN if it had none
    last_s: Floats
    end_s: Floats
    tokens: Floats  # NaN if it failed
    prompt_tokens: Floats
    # These are the same for every request of a plain load, and then take no memory.
    unstreamed_tokens: Floats
    answer_s: Floats  # after the first chunk; NaN if no answer came
    cached_tokens: Floats  # NaN, here and below, where it is not known
    reusable_tokens: Floats
    shared_tokens: Floats
    shared_key: Floats
    conversation: Floats
    turn: Floats
    think_s: Floats

    @property
    def itl_s(self) -> Floats:
        gaps = np.maximum(self.tokens - self.unstreamed_tokens - 1, 1)
        return (self.last_s - self.first_s) / gaps

    @property
    def decoding_s(self) -> Floats:
        """When its first token was made. Reasoning that was not sent is taken to be as fast as the rest."""
        if not self.unstreamed_tokens.any():
            return self.first_s
        return np.maximum(self.first_s - self.unstreamed_tokens * self.itl_s, self.sent_s)

    def waits_ms(self) -> tuple[Floats, Floats]:
        """TTFT and latency, in the order of the requests' starts."""
        order = np.argsort(self.start_s)
        return ((self.first_s - self.start_s) * 1e3)[order], ((self.end_s - self.start_s) * 1e3)[order]

    @property
    def done(self) -> Mask:
        return ~np.isnan(self.tokens)

    def take(self, which: Mask) -> Self:
        if which.all():
            return self
        columns, count = (getattr(self, field.name) for field in fields(self)), int(which.sum())
        return type(self)(*(column[which] if any(column.strides) else column[:count] for column in columns))


class _RareColumn:
    """It holds one value, until a second comes."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._count, self._values = 0, array("d")

    def add(self, value: float | None) -> None:
        self._first = self._first if self._count else value
        if not self._values and value != self._first:
            self._values = array("d", [np.nan if self._first is None else self._first]) * self._count
        if self._values:
            self._values.append(np.nan if value is None else value)
        self._count += 1

    def values(self) -> Floats:
        if self._values:
            return np.frombuffer(self._values)
        return np.broadcast_to(np.array(self._first, float), self._count)


class Tally:
    def __init__(self) -> None:
        self._values = array("d")
        self._rare = [_RareColumn() for _ in range(9)]
        self.count = self.resent = self.input_tokens = self.output_tokens = 0
        self.asked_input_tokens = self.asked_output_tokens = 0
        self.failures: Counter[Failure] = Counter()
        self.first_failed: RequestRecord | None = None
        self.last_failed: RequestRecord | None = None
        self.input_estimated = self.output_estimated = False

    @property
    def completed(self) -> int:
        return self.count - self.failures.total()

    @property
    def outage(self) -> int:
        """How many requests were sent after the last that completed. Refusals are no outage."""
        if self.last_failed is None or (self.last_failed.error or "").startswith(("HTTP 4", "gRPC INVALID")):
            return 0
        every = self.columns()
        return int((every.start_s > every.start_s[every.done].max(initial=0)).sum())

    def add(self, record: RequestRecord) -> None:
        self.count += 1
        self.resent += record.resent
        start_s, first_s, last_s, tokens = record.start_s, np.nan, np.nan, np.nan
        if record.failure:
            self.failures[record.failure] += 1
            self.first_failed, self.last_failed = self.first_failed or record, record
        else:
            tokens = record.output_tokens
            if chunks_ms := record.chunks_ms:
                first_s, last_s = start_s + chunks_ms[0] / 1e3, start_s + chunks_ms[-1] / 1e3
            self.output_tokens += record.output_tokens
            self.input_tokens += record.input_tokens or 0
            self.asked_input_tokens += record.asked_input_tokens or 0
            self.asked_output_tokens += record.asked_output_tokens or 0
            self.input_estimated |= record.input_tokens_estimated
            self.output_estimated |= record.output_tokens_estimated
        sent_s = start_s + record.send_delay_ms / 1e3
        times_s = (start_s, sent_s, first_s, last_s, record.end_s)
        self._values.extend((record.client, *times_s, tokens, record.input_tokens or 1))
        answer_ms = record.first_answer_ms if record.reasoning_chunks else None
        rare = (
            record.unstreamed_tokens,
            record.reasoning_chunks and answer_ms and (answer_ms - record.chunks_ms[0]) / 1e3,
            record.cached_tokens,
            record.reusable_tokens,
            record.shared_tokens,
            record.shared_key,
            record.conversation,
            record.turn,
            record.think_s,
        )
        for column, value in zip(self._rare, rare, strict=True):
            column.add(value)

    def columns(self) -> Columns:
        """They share this tally's memory, so add nothing while they are in use."""
        rare = (column.values() for column in self._rare)
        return Columns(*np.frombuffer(self._values).reshape(self.count, -1).T, *rare)
