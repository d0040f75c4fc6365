"""Made-up prompts of a set length, which differ from their first tokens on."""

import math
import random
from collections.abc import Sequence
from typing import Any

from batchscope.loadgen.protocols.base import Prompt

# Each is one token, with or without a leading space, in the common BPE vocabularies.
WORDS = """
the and for with from that this have not are was but all can one out new now way use how our may get has
his her him its two any old see who did let put end set run top big low red car air man day age art key
time work life year home hand part case point group number world house water light sound place line name
book word head side form room game door road tree fire land star wind rain food city
""".split()  # noqa: SIM905

_UNIQUE_PROMPTS = 1 << 32  # the head of a prompt counts up to this
_FILLER_SYMBOLS = 1 << 14


class Prompts:
    """Of words, or of token ids. Generators with one seed and different lanes never give the same head."""

    def __init__(self, alphabet: Sequence[Any], seed: int, lane: int = 0, lanes: int = 1) -> None:
        self._alphabet, self._seed, self._lanes = alphabet, seed, lanes
        rng = random.Random(seed)
        self._filler = rng.choices(alphabet, k=_FILLER_SYMBOLS)
        self._serial = rng.randrange(_UNIQUE_PROMPTS) + lane
        self.head_length = math.ceil(math.log(_UNIQUE_PROMPTS, max(2, len(alphabet))))

    def distinct(self, length: int) -> list[Any]:
        self._serial += self._lanes
        return self._spell(self._serial, length)

    def shared(self, key: str, length: int) -> list[Any]:
        """The same for the same key, in every lane."""
        return self._spell(random.Random(f"{self._seed} {key}").randrange(_UNIQUE_PROMPTS), length)

    def head(self, key: str) -> list[Any]:
        """Long enough to differ from every other key's, and every other seed's."""
        return self.shared(key, self.head_length)

    def _spell(self, number: int, length: int) -> list[Any]:
        # The head spells a number, lowest digit first: chance alone would repeat short prompts.
        alphabet, base = self._alphabet, len(self._alphabet)
        symbols = [alphabet[number // base**place % base] for place in range(min(length, self.head_length))]
        at = number * 7919 % _FILLER_SYMBOLS
        while len(symbols) < length:
            symbols += self._filler[at : at + length - len(symbols)]
            at = 0
        return symbols


def as_prompt(symbols: list[Any]) -> Prompt:
    return " ".join(symbols) if isinstance(symbols[0], str) else symbols
