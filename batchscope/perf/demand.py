"""The load that a deployment is to serve."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean


@dataclass(frozen=True)
class Tokens:
    """A distribution of lengths, as values that are equally likely."""

    values: tuple[float, ...]

    @classmethod
    def fixed(cls, count: float) -> "Tokens":
        return cls((count,))

    @cached_property
    def mean(self) -> float:
        return fmean(self.values)

    @cached_property
    def weighted_mean(self) -> float:
        """The length that the mean token belongs to: long ones hold more of them."""
        return fmean(value * value for value in self.values) / self.mean

    @property
    def variability(self) -> float:
        """1 plus the squared coefficient of variation, by which queues grow."""
        return self.weighted_mean / self.mean


@dataclass(frozen=True, kw_only=True)
class Demand:
    """It has clients, or a rate."""

    prompt: Tokens
    output: Tokens
    clients: float | None = None
    rate_per_s: float | None = None  # of random arrivals
    hit_rate: float = 0.0  # the share of prompt tokens that the prefix cache serves
    shared_tokens: float = 0.0  # of each prompt, that the running requests hold one copy of
    prefixes: int = 1  # different ones of that length
    has_turns: bool = False  # the other hits need the pool to keep each conversation between its turns
    hits_by_pool: tuple[tuple[float, float], ...] = ()  # a replica's tokens and the hit rate, where measured
    think_s: float = 0.0  # from a reply to its client's next request
    evictions_each: float = 0.0  # the youngest go, so each costs about a prompt

    @property
    def new_tokens(self) -> float:
        """That the mean prompt computes."""
        return max(1.0, self.prompt.mean * (1 - self.hit_rate) * (1 + self.evictions_each))

    @cached_property
    def longest_tokens(self) -> float:
        return max(self.prompt.values) + max(self.output.values)

    @property
    def context_tokens(self) -> float:
        """Of the mean request while it decodes."""
        return self.prompt.mean + self.output.weighted_mean / 2
