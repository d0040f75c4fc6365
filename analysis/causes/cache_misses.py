"""Under conversations: how far the prefix cache is from its ceiling, why, and where its cliff is."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from batchscope.analysis.causes.base import NOTABLE
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.records.finding import PrefixCache
from batchscope.records.load import Conversations, Level

_USUAL_BLOCK_TOKENS = 32
_POOL_DOUBT = 0.8  # a pool may hold this much less than its size says, or that much more
_LEAST_SHOWN = 0.0005
_REASONS = ("the cache being off", "eviction", "routing", "prompts that changed")


class Reasons(NamedTuple):
    """Shares of the prompts' tokens."""

    cache_off: float = 0.0
    eviction: float = 0.0
    routing: float = 0.0
    changed: float = 0.0


@dataclass(frozen=True)
class Misses:
    window: Window
    level: Level
    conversations: Conversations
    hit_rate: float
    ceiling: float

    @classmethod
    def of(cls, window: Window) -> Self | None:
        """None unless the load is of conversations, and something tells of the hits."""
        level = window.level
        if not (level and level.valid and level.conversations and level.prefix_hit_ceiling):
            return None
        is_counted = level.prefix_hit_rate is not None or steps.hit_rate(window.samples) is not None
        if not is_counted and window.settings.prefix_cache is not False:
            return None
        return cls(
            window, level, level.conversations, steps.hit_rate_under(window, level), level.prefix_hit_ceiling
        )

    @property
    def gap(self) -> float:
        return max(0.0, self.ceiling - self.hit_rate)

    @property
    def histories(self) -> float:
        """The share of the prompts that could be reused, less a beginning that most of them have."""
        return max(
            1e-6, self.ceiling - self.conversations.shared_tokens / (self.level.mean_input_tokens or 1)
        )

    @property
    def replies(self) -> float:
        """What may miss with no fault: a template may write a reply anew, and only whole blocks are kept."""
        if self.conversations.missed_replies is not None:
            return min(self.gap, self.conversations.missed_replies)
        block_tokens = self.window.settings.tokens_per_block or _USUAL_BLOCK_TOKENS
        prompt_tokens, reply_tokens = (
            self.level.mean_input_tokens or 1,
            self.level.output_tokens / self.level.completed,
        )
        could_be_all = self.gap * prompt_tokens <= reply_tokens + block_tokens
        return self.gap if could_be_all else block_tokens / 2 / prompt_tokens

    @property
    def room_tokens(self) -> float | None:
        """For histories, in one replica's pool."""
        tokens = self.window.replica.pool_tokens
        if not (tokens and self.conversations.cache_tokens) or self.window.server.has_slots:
            return None
        return max(0.0, tokens - self.conversations.shared_tokens)

    def evicted(self, pools: float) -> float:
        """The share of the prompts that would be lost with so many times that room; 0 if it is not known."""
        if self.room_tokens is None:
            return 0.0
        needs = self.conversations.cache_tokens
        return self.histories * float(
            np.interp(pools * self.room_tokens, needs, np.linspace(1, 0, len(needs)))
        )

    @property
    def needed_tokens(self) -> float:
        """Of each replica's pool, for all the histories, if each conversation stays with one replica."""
        talks, level = self.conversations, self.level
        each = (level.mean_input_tokens or 0) + level.output_tokens / level.completed - talks.shared_tokens
        return max(talks.cache_tokens, default=talks.live * each) / self.window.engines

    @cached_property
    def cliff(self) -> float | None:
        """Live conversations, from the level nearest to it: a queue changes the order of the turns."""
        if self.room_tokens is None or self.evicted(self.window.engines / _POOL_DOUBT) > self.gap + NOTABLE:
            return None  # a server that keeps more than its pool could has a second cache
        room_tokens = self.window.engines * self.room_tokens
        ratios = (
            (room_tokens / max(1.0, float(np.quantile(talks.cache_tokens, 1 - NOTABLE))), talks.live)
            for level in self.window.context.of_turns
            if (talks := level.conversations) and talks.cache_tokens
        )
        ratio, live = min(ratios, key=lambda pair: abs(math.log(pair[0] + 1e-9)))
        return ratio * (live - 0.5) + 0.5  # a token needs room for half of its own history, on average

    def hits_by_pool(self) -> tuple[tuple[float, float], ...]:
        """Sizes of a replica's pool, each with the hit rate that it would give."""
        needs, shared = self.conversations.cache_tokens, self.conversations.shared_tokens
        lost = np.minimum(self.reasons.eviction, self.histories * np.linspace(1, 0, len(needs))).tolist()
        return tuple(
            (shared + tokens / self.window.engines, self.hit_rate + self.reasons.eviction - share)
            for tokens, share in zip(needs, lost, strict=True)
            if self.room_tokens is not None
        )

    @cached_property
    def reasons(self) -> Reasons:
        setting = self.window.settings.prefix_cache
        if setting is False:
            return Reasons(cache_off=self.gap)
        eviction = min(self.gap - self.replies, self._eviction)
        rest = self.gap - self.replies - eviction
        has_hit = self.hit_rate or any(level.prefix_hit_rate for level in self.window.context.of_turns)
        if setting is None and not has_hit and rest >= eviction:
            return Reasons(cache_off=self.gap)
        routing = rest if self._is_scattered(rest) else 0.0
        return Reasons(eviction=eviction, routing=routing, changed=self.gap - eviction - routing)

    @property
    def is_inferred(self) -> bool:
        """Whether the split lacks the pool's size."""
        return self.room_tokens is None

    @property
    def _eviction(self) -> float:
        """At most. With no pool in sight, it is what a much lighter load did not miss."""
        if self.room_tokens is not None:
            return self.evicted(self.window.engines * _POOL_DOUBT)
        light = self.window.context.of_turns[0]
        talks = light.conversations
        if not (talks and light.prefix_hit_rate is not None and 2 * talks.live < self.conversations.live):
            return 0.0 if not self.hit_rate or self._finds_older_turns(self.gap) else math.inf
        lighter = Misses(self.window, light, talks, light.prefix_hit_rate, light.prefix_hit_ceiling or 0)
        return max(
            0.0,
            self.gap - self.replies - self.histories * (lighter.gap - lighter.replies) / lighter.histories,
        )

    def _is_scattered(self, missed: float) -> bool:
        """Some turns then still meet their history. Prompts whose start changes never do."""
        window = self.window
        if window.engines == 1:
            return (window.is_from_clients and not window.other) and self._finds_older_turns(missed)
        is_met = self.gap < self.histories * (1 - 1 / (2 * window.engines))
        return is_met or self.evicted(_POOL_DOUBT) > (1 - NEAR) * self.histories

    def _finds_older_turns(self, missed: float) -> bool:
        """As a replica does that some turns have passed by."""
        return (self.conversations.missed_turns or 0) > NOTABLE * missed

    @property
    def served(self) -> str:
        return f"serves {self.hit_rate:.0%} of the prompts' tokens, where it could serve {self.ceiling:.0%}"

    def describe(self) -> PrefixCache:
        live, cliff = self.conversations.live, self.cliff
        lost = sorted(zip(self.reasons, _REASONS, strict=True), reverse=True)
        parts = [f"{self.hit_rate:.1%} hits, of {self.ceiling:.1%} that could be"]
        if self.gap > self.replies + _LEAST_SHOWN:
            shown = [f"{100 * share:.1f} to {reason}" for share, reason in lost if share >= _LEAST_SHOWN]
            parts += ["of those points it loses about " + ", ".join(shown)] * bool(shown)
        if cliff is not None:
            pools = "the pools hold" if self.window.engines > 1 else "the pool holds"
            parts.append(
                f"{pools} about {cliff:,.{int(cliff < 10)}f} such conversations, and {live:,.0f} were live"
            )
        return PrefixCache(
            hit_rate=round(self.hit_rate, 4),
            ceiling=self.ceiling,
            **{name: round(share, 4) for name, share in self.reasons._asdict().items()},
            live_conversations=live,
            cliff_conversations=None if cliff is None else round(cliff, 1),
            summary="; ".join(parts),
        )
