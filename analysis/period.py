"""The loaded part of a log, and the facts about it that several rules need."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

from batchscope.analysis.curve import Curve, highest
from batchscope.analysis.servers import DIALECTS, Dialect
from batchscope.records.choices import Policy
from batchscope.records.load import Level
from batchscope.records.server_log import Sample, ServerLog, ServerSettings

MANY_STEPS = 20  # enough to show a pattern
_FULL_POOL = 0.75
# A no-evict policy promises each request room for all its output. A pool at least this full of written
# tokens, or one whose promises would be of an ordinary request's size, is plausibly promised in full.
_PLAUSIBLY_WRITTEN = 0.25
_ORDINARY_REQUEST_TOKENS = 2048
# Any card that serves an LLM has memory for more, so a smaller pool points to a token cap.
_SURELY_CAPPED_TOKENS = 16_384


@dataclass(frozen=True)
class PoolPeak:
    """The fullest that the KV pool was seen."""

    used: int
    total: int
    scheduled: int

    @property
    def blocks_per_request(self) -> float:
        return self.used / self.scheduled


@dataclass(frozen=True)
class Period:
    log: ServerLog
    samples: list[Sample]  # never empty, and none is idle
    level: Level | None = None  # the sweep level that these steps served
    curve: Curve | None = None

    @classmethod
    def loaded(cls, log: ServerLog, levels: list[Level]) -> Self | None:
        """A sweep's highest level, or else the steps with at least half the peak load. None if idle."""
        busy = [sample for sample in log.samples if sample.active > 0]
        if not busy:
            return None
        if levels:
            top = highest(levels)
            during = [
                s for s in busy if s.time_s is not None and top.start_s <= s.time_s <= top.full_load_end_s
            ]
            if during:
                return cls(log, during, top, Curve.of(levels))
        # Not the maximum: a brief spike is not the load.
        peak = sorted(sample.active for sample in busy)[len(busy) * 99 // 100]
        return cls(log, [sample for sample in busy if 2 * sample.active >= peak])

    @property
    def settings(self) -> ServerSettings:
        return self.log.settings

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.log.server]

    @property
    def is_long(self) -> bool:
        return len(self.samples) >= MANY_STEPS

    def holds_back(self, sample: Sample) -> bool:
        """Whether a request sat this step out although the batch had room for it."""
        return 0 < sample.scheduled < min(sample.active, self.settings.max_batch_size or sample.active)

    @cached_property
    def held(self) -> list[Sample]:
        return [sample for sample in self.samples if self.holds_back(sample)]

    @cached_property
    def mean_active(self) -> float:
        return fmean(sample.active for sample in self.samples)

    @cached_property
    def most_scheduled(self) -> int:
        return max(sample.scheduled for sample in self.samples)

    @cached_property
    def most_tokens(self) -> int:
        return max(sample.tokens or 0 for sample in self.samples)

    @cached_property
    def longest_prompt_tokens(self) -> float:
        """A lower bound: a step gives only the mean of its prompts."""
        prefills = [
            s.context_tokens / s.context_requests
            for s in self.samples
            if s.context_requests and s.context_tokens
        ]
        return max(prefills, default=0)

    @cached_property
    def num_pauses(self) -> int | None:
        counts = [sample.paused for sample in self.samples if sample.paused is not None]
        return sum(counts) if counts else None

    @cached_property
    def pool_peak(self) -> PoolPeak | None:
        seen = [(s.kv_blocks_used, s.scheduled) for s in self.samples if s.kv_blocks_used and s.scheduled]
        if not seen or not self.settings.kv_blocks:
            return None
        used, scheduled = max(seen)
        return PoolPeak(used, self.settings.kv_blocks, scheduled)

    def pool_capacity(self, sample: Sample) -> float:
        """How many requests like this step's the pool could hold; too high if promises are not logged."""
        peak = self.pool_peak
        if peak is None:
            return math.inf
        written_each = max(peak.blocks_per_request, (sample.kv_blocks_used or 0) / sample.scheduled)
        claimed = sample.kv_blocks_claimed
        return peak.total / (claimed / sample.scheduled if claimed else written_each)

    def pool_has_room_beside(self, sample: Sample) -> bool:
        return self.pool_capacity(sample) >= sample.scheduled + 1

    @cached_property
    def pool_is_capped(self) -> bool:
        """Whether a setting, not memory, sizes the pool. Judged by its size where the log does not say."""
        blocks, block = self.settings.kv_blocks, self.settings.tokens_per_block
        if blocks and self.settings.kv_blocks_uncapped:
            return blocks < self.settings.kv_blocks_uncapped
        return bool(blocks and block and blocks * block <= _SURELY_CAPPED_TOKENS)

    @cached_property
    def pool_is_full(self) -> bool:
        """Written tokens alone leave about no room for one more request."""
        peak = self.pool_peak
        return peak is not None and peak.used + peak.blocks_per_request >= _FULL_POOL * peak.total

    @cached_property
    def pool_is_tight(self) -> bool:
        """Full, or too small for the active requests and plausibly promised to those that run."""
        peak = self.pool_peak
        if peak is None or self.pool_is_full:
            return self.pool_is_full
        admissible = min(self.mean_active, self.settings.max_batch_size or self.mean_active)
        if admissible * peak.blocks_per_request <= peak.total:
            return False
        block = self.settings.tokens_per_block
        ordinary = block is not None and peak.total * block / self.most_scheduled <= _ORDINARY_REQUEST_TOKENS
        return ordinary or peak.used + peak.blocks_per_request >= _PLAUSIBLY_WRITTEN * peak.total

    @cached_property
    def mixes_prefill_and_decode(self) -> bool:
        return any(0 < (sample.context_requests or 0) < sample.scheduled for sample in self.log.samples)

    @cached_property
    def batches_are_static(self) -> bool:
        if self.settings.policy:
            return self.settings.policy is Policy.STATIC_BATCH
        if self.num_pauses:
            return False
        # Equal requests in a full pool also start and end together, but their batch never dwindles.
        refills = any(sample.context_requests for sample in self.samples)
        dwindled = any(
            not s.context_requests and s.scheduled <= 0.75 * self.most_scheduled for s in self.held
        )
        return self.is_long and refills and dwindled and not self.mixes_prefill_and_decode
