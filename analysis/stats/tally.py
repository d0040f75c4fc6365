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

    @property
    def done(self) -> Mask:
        return ~np.isnan(self.tokens)

    def take(self, which: Mask) -> Self:
        return self if which.all() else type(self)(*(getattr(self, f.name)[which] for f in fields(self)))


class Tally:
    def __init__(self) -> None:
        self._values = array("d")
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

    def columns(self) -> Columns:
        """They share this tally's memory, so add nothing while they are in use."""
        return Columns(*np.frombuffer(self._values).reshape(self.count, -1).T)
