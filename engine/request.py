"""A request, as it is submitted and as the scheduler tracks it."""

import random
from enum import StrEnum
from functools import cached_property

from msgspec import Struct


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"


class Sampling(Struct, frozen=True):
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    seed: int | None = None


class Request(Struct, frozen=True):
    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()


class Sequence:
    """A request's progress. `tokens[:num_computed]` have their keys and values in `blocks`."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.max_len = len(request.prompt) + request.max_tokens
        self.blocks: list[int] = []
        self.num_computed = 0
        self.generating = False
        self.ended = False

    @cached_property
    def rng(self) -> random.Random:
        """One stream a request, so that a seed gives the same text whatever shares the batch."""
        return random.Random(self.request.sampling.seed)

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.request.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.tokens) >= self.max_len else None
