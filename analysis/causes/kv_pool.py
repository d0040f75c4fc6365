"""The KV pool's arithmetic, which several causes share.

A server that reserves holds room for output that is not yet written, and most log that room as free. The
pool's capacity is then known only between two bounds.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from batchscope.analysis.causes.base import Capacity, Match, capacity
from batchscope.analysis.evidence.window import NEAR, Window, typical
from batchscope.records.finding import Cause
from batchscope.records.server_log import Sample
from batchscope.records.server_settings import Precedence

OF_THE_POOL = (Cause.KV_POOL_EXHAUSTED, Cause.KV_OVER_RESERVED, Cause.PREEMPTION_THRASH)
# Any card that serves an LLM has memory for more, so a smaller pool points to a token cap.
_SMALL_POOL_TOKENS = 16_384
_SHORT_TOKENS = 512
BRIMMING = 0.95
_REFILLING = 2 / 3  # usage dips to this as a large request leaves, or waits at the head of the queue


@dataclass(frozen=True)
class Pool:
    window: Window

    @property
    def tokens(self) -> int | None:
        return self.window.replica.pool_tokens

    @cached_property
    def peak(self) -> Sample | None:
        """When it was fullest."""
        seen = [sample for sample in self.window.samples if sample.kv_usage is not None and sample.scheduled]
        return max(seen, key=lambda sample: (sample.kv_usage, sample.scheduled), default=None)

    @property
    def usage(self) -> float:
        return (self.peak and self.peak.kv_usage) or 0.0

    @property
    def is_small(self) -> bool:
        return self.tokens is not None and self.tokens <= _SMALL_POOL_TOKENS

    @cached_property
    def is_mostly_unwritten(self) -> bool:
        """If it is full, then of reservations."""
        settings = self.window.settings
        if not self.window.replica.reserves or self.is_small:
            return False
        if self.peak:
            return self.usage + share_each(self.peak) < 0.5
        asks_for_much = (settings.output_tokens or 0) >= 4 * max(settings.prompt_tokens or 0, _SHORT_TOKENS)
        return asks_for_much or bool(self.tokens and self.window.samples and not self.window.counts_waiting)

    def most_requests(self, sample: Sample) -> float:
        """Like this sample's. It is too high where reservations are not logged."""
        each = max(share_each(self.peak) if self.peak else 0, share_each(sample))
        if sample.kv_reserved is not None and sample.scheduled:
            each = ((sample.kv_usage or 0) + sample.kv_reserved) / sample.scheduled
        return round(1 / each, 6) if each else math.inf

    @cached_property
    def capacity(self) -> Capacity | None:
        window = self.window
        if window.server.has_slots or not (self.peak or self.tokens or window.num_evictions):
            return None
        is_plausible = self.usage >= _REFILLING or (
            window.replica.reserves and not self.is_mostly_unwritten and (bool(self.peak) or self.is_small)
        )
        found = capacity(
            window,
            self._bounds,
            is_inferred=is_plausible and bool(window.held),
            near=NEAR if window.replica.reserves else BRIMMING,
        )
        if not window.held or found.match is Match.RULED_OUT:
            return found
        running = typical(window.held).scheduled or 1
        if found.match is Match.SHOWN:  # with a part of one more, so that a limit of just that size is lower
            return found._replace(requests=running + 0.5)
        return found._replace(requests=running) if window.replica.reserves else found

    def _bounds(self, sample: Sample) -> tuple[float, float]:
        """The least and the most requests that it may hold, beside that sample."""
        window, settings, tokens = self.window, self.window.settings, self.tokens
        reserves = window.replica.reserves
        is_below_cap = sample.scheduled < (settings.max_batch_size or math.inf)
        is_evicting = window.num_evictions and (sample.paused or (sample.kv_usage or 1) >= _REFILLING)
        if window.held and is_evicting and is_below_cap:
            return sample.scheduled, sample.scheduled
        prompt, output = settings.prompt_tokens, settings.output_tokens
        stated = prompt + output if prompt and output else None
        longest = stated or settings.max_seq_len or math.inf
        if (
            reserves
            and tokens
            and not window.counts_waiting
            and 1 < window.most_scheduled == tokens // longest
        ):
            return tokens // longest, tokens // longest  # just what it allows if each request claims the most
        if not self.peak:
            shortest = stated or output or min(longest, _SHORT_TOKENS)
            return (tokens or 0) / longest, (tokens or math.inf) / shortest
        most = self.most_requests(sample)
        if sample.kv_reserved is not None or not reserves:  # the next request may be a large one
            return _REFILLING * most, max(1, most - 1) * (BRIMMING if window.has_steps else 1)
        reserved = output or window.server.most_reserved_tokens or longest
        if_each_reserves_all = tokens / (share_each(sample) * tokens + reserved) if tokens else 0
        if_few_reserve = most * (NEAR**2 if window.has_steps else NEAR)
        as_stated = tokens / stated if tokens and stated else most
        return min(if_each_reserves_all, most), min(if_few_reserve, as_stated)

    @cached_property
    def is_capped(self) -> bool | None:
        """Whether a setting, not memory, sizes it; None if the evidence does not say."""
        settings = self.window.settings
        if settings.kv_sized_in_bytes or settings.fullest_pool:
            return True
        if settings.kv_blocks and settings.kv_blocks_uncapped:
            return settings.kv_blocks < settings.kv_blocks_uncapped
        if settings.kv_token_cap and self.tokens:
            return self.tokens >= NEAR * settings.kv_token_cap
        if settings.kv_block_cap:
            return True
        return False if settings.launched and "kv_token_cap" not in settings.origins else None

    def describe(self) -> str | None:
        settings, tokens = self.window.settings, self.tokens
        blocks, block = settings.kv_blocks, settings.tokens_per_block
        if settings.fullest_pool:
            return (
                f"the model's {settings.fullest_pool} pool is its fullest{settings.source_of('fullest_pool')}"
            )
        if blocks:
            size = f"{blocks:,} block{'s' * (blocks != 1)}" + (
                f" x {block} tokens = {tokens:,} tokens" if block else ""
            )
        elif tokens:
            size = f"{'about ' * (settings.precedence('kv_tokens') is Precedence.DEFAULT)}{tokens:,} tokens"
        else:
            return None
        name = "kv_blocks" if blocks else "kv_tokens" if settings.kv_tokens else "kv_token_cap"
        text, knob = f"the KV pool is {size}", self.window.server.kv_cap.name
        if self.is_capped and settings.kv_token_cap and NEAR * (tokens or 0) <= settings.kv_token_cap:
            return f"{text}, the value of {knob}{settings.source_of('kv_token_cap')}"
        if self.is_capped and block and settings.kv_blocks_uncapped:
            return f"{text}, set by {knob}; memory has room for {settings.kv_blocks_uncapped * block:,}"
        return text + settings.source_of(name)

    def describe_share(self, usage: float) -> str:
        if blocks := self.window.settings.kv_blocks:
            return f"{round(usage * blocks):,} blocks ({usage:.0%})"
        return f"{usage:.0%}"

    def describe_use(self) -> list[str]:
        window, lines = self.window, list(filter(None, [self.describe()]))
        if not window.samples or (sample := typical(window.fullest)).kv_usage is None:
            return lines
        text = f"KV usage is {self.describe_share(sample.kv_usage)}"
        if sample.kv_reserved:
            text += f", with another {self.describe_share(sample.kv_reserved)} reserved for later output"
        elif sample.kv_reserved is None and window.replica.reserves and sample.kv_usage < NEAR:
            text += ", but the server also reserves room for output not yet written, and logs it as free"
        return [*lines, text]


pool_of = lru_cache(maxsize=2)(Pool)


def share_each(sample: Sample) -> float:
    return (sample.kv_usage or 0) / sample.scheduled if sample.scheduled else 0.0
