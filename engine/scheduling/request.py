"""A request, as it is submitted and as the scheduler tracks it."""

import random
from enum import StrEnum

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

    __slots__ = (
        "_rng",
        "block_keys",
        "blocks",
        "ended",
        "generating",
        "id",
        "max_blocks",
        "max_len",
        "num_cached",
        "num_computed",
        "num_in_flight",
        "num_passed",
        "request",
        "stop_token_ids",
        "tokens",
    )

    def __init__(self, request: Request) -> None:
        self.request = request
        self.id, self.stop_token_ids = request.id, request.stop_token_ids
        self.tokens = list(request.prompt)
        self.max_len = len(request.prompt) + request.max_tokens
        self.max_blocks = 0  # that it may yet hold at once; the scheduler sets it
        self.blocks: list[int] = []
        # The first of those, which a sliding window has left behind. Their ids are stale, and masked.
        self.num_passed = 0
        self.block_keys: list[bytes] = []  # the prefix cache's
        self.num_computed = 0
        self.num_cached: int | None = None  # of its prompt's tokens, when it was first scheduled
        self.num_in_flight = 0  # of the last tokens
        self.generating = False
        self.ended = False
        self._rng: random.Random | None = None

    @property
    def held_blocks(self) -> list[int]:
        return self.blocks[self.num_passed :]

    @property
    def rng(self) -> random.Random:
        """One stream a request, so that a seed gives the same text whatever shares the batch."""
        self._rng = self._rng or random.Random(self.request.sampling.seed)
        return self._rng
