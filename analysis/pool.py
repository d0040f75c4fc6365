"""What a stretch of samples shows of the KV pool, in shares of it, and its size in words."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from batchscope.analysis.server import Server
from batchscope.records.server_log import Sample
from batchscope.records.server_settings import Authority

# Any card that serves an LLM has memory for more, so a smaller pool points to a token cap.
SMALL_POOL_TOKENS = 16_384
_FULL = 0.9
_LARGER_THAN_MEAN = 1.25  # the next request may be
_FULL_WITH_PROMISES = 0.75
# A no-evict policy promises each request room for all its output. A pool at least this full of written
# tokens, or one whose promises would be of an ordinary request's size, is plausibly promised in good faith.
_PLAUSIBLY_WRITTEN = 0.35
_ORDINARY_REQUEST_TOKENS = 2048


@dataclass(frozen=True)
class Pool:
    server: Server
    samples: list[Sample]

    @property
    def tokens(self) -> int | None:
        settings = self.server.settings
        return None if settings.fullest_pool else settings.kv_tokens or settings.kv_token_cap

    @cached_property
    def peak(self) -> Sample | None:
        """When it was fullest."""
        seen = [sample for sample in self.samples if sample.kv_usage is not None and sample.scheduled]
        return max(seen, key=lambda sample: (sample.kv_usage, sample.scheduled), default=None)

    @property
    def peak_usage(self) -> float:
        return (self.peak and self.peak.kv_usage) or 0.0

    @cached_property
    def peak_each(self) -> float:
        return share_each(self.peak) if self.peak else 0.0

    def is_full_at(self, sample: Sample) -> bool:
        """Written tokens alone leave about no room for one more request."""
        return (sample.kv_usage or 0) + _LARGER_THAN_MEAN * share_each(sample) >= _FULL

    def capacity(self, sample: Sample) -> float:
        """How many requests like this sample's it could hold; too high if promises are not logged."""
        each = max(self.peak_each, share_each(sample))
        if sample.kv_reserved is not None and sample.scheduled:
            each = ((sample.kv_usage or 0) + sample.kv_reserved) / sample.scheduled
        return round(1 / each, 6) if each else math.inf

    def has_room_beside(self, sample: Sample) -> bool:
        return self.capacity(sample) >= sample.scheduled + 1

    @cached_property
    def is_full(self) -> bool:
        """At its peak, and allowing for promises where there are any."""
        if self.peak is None:
            return False
        promised = self.server.reserves and self.peak_usage + self.peak_each >= _FULL_WITH_PROMISES
        return promised or self.is_full_at(self.peak)

    @cached_property
    def is_tight(self) -> bool:
        """Full, or too small for the active requests and plausibly promised to those that run."""
        if self.peak is None or self.is_full or not self.server.reserves:
            return self.is_full
        active = fmean(sample.active for sample in self.samples)
        if min(active, self.server.settings.max_batch_size or active) * self.peak_each <= 1:
            return False
        most = max(sample.scheduled for sample in self.samples)
        ordinary = self.tokens is not None and self.tokens / most <= _ORDINARY_REQUEST_TOKENS
        return ordinary or self.peak_usage + self.peak_each >= _PLAUSIBLY_WRITTEN

    @property
    def is_small(self) -> bool:
        return self.tokens is not None and self.tokens <= SMALL_POOL_TOKENS

    @cached_property
    def is_capped(self) -> bool | None:
        """Whether a setting, not memory, sizes it; None if the evidence does not say."""
        settings = self.server.settings
        if settings.kv_sized_in_bytes or settings.fullest_pool:
            return True
        if settings.kv_blocks and settings.kv_blocks_uncapped:
            return settings.kv_blocks < settings.kv_blocks_uncapped
        if settings.kv_token_cap and self.tokens:
            return self.tokens >= _FULL * settings.kv_token_cap
        if settings.kv_block_cap:
            return True
        return False if settings.launched and "kv_token_cap" not in settings.origins else None

    def describe(self) -> str | None:
        settings, tokens = self.server.settings, self.tokens
        blocks, block = settings.kv_blocks, settings.tokens_per_block
        if settings.fullest_pool:
            return f"the model's {settings.fullest_pool} pool is its fullest{settings.whence('fullest_pool')}"
        if blocks:
            size = f"{blocks:,} block{'s' * (blocks != 1)}" + (
                f" x {block} tokens = {tokens:,} tokens" if block else ""
            )
        elif tokens:
            size = f"{'about ' * (settings.authority('kv_tokens') is Authority.DEFAULT)}{tokens:,} tokens"
        else:
            return None
        name = "kv_blocks" if blocks else "kv_tokens" if settings.kv_tokens else "kv_token_cap"
        text, knob = f"the KV pool is {size}", self.server.dialect.kv_cap.name
        if self.is_capped and settings.kv_token_cap and _FULL * (tokens or 0) <= settings.kv_token_cap:
            return f"{text}, the value of {knob}{settings.whence('kv_token_cap')}"
        if self.is_capped and block and settings.kv_blocks_uncapped:
            return f"{text}, set by {knob}; memory has room for {settings.kv_blocks_uncapped * block:,}"
        return text + settings.whence(name)

    def describe_share(self, usage: float) -> str:
        if blocks := self.server.settings.kv_blocks:
            return f"{round(usage * blocks):,} blocks ({usage:.0%})"
        return f"{usage:.0%}"


def share_each(sample: Sample) -> float:
    return (sample.kv_usage or 0) / sample.scheduled if sample.scheduled else 0.0
