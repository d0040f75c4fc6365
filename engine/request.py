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
    """A request's progress. Once the launched steps have run, `blocks` hold `tokens[:num_computed]`.

    A token that a step in flight has yet to give is a negative number in `tokens`: its index, from the end,
    among that step's tokens. An executor looks it up on the device, so the next step need not wait for it.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.max_len = len(request.prompt) + request.max_tokens
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []  # the prefix cache's
        self.num_computed = 0
        self.num_in_flight = 0  # of the last tokens
        self.generating = False
        self.ended = False

    @cached_property
    def rng(self) -> random.Random:
        """One stream a request, so that a seed gives the same text whatever shares the batch."""
        return random.Random(self.request.sampling.seed)

    def receive(self, token: int) -> FinishReason | None:
        """Put the oldest token in flight in its place."""
        self.tokens[-self.num_in_flight] = token
        self.num_in_flight -= 1
        if token in self.request.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.tokens) - self.num_in_flight >= self.max_len else None
