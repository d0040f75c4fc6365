"""Prompts of a set length that differ from the start, so that no prefix cache is measured by accident."""

import math
import random

from batchscope.loadgen.protocols.base import Prompt

# Each is one token, with or without a leading space, in the common BPE vocabularies.
WORDS = """
the and for with from that this have not are was but all can one out new now way use how our may get has
his her him its two any old see who did let put end set run top big low red car air man day age art key
time work life year home hand part case point group number world house water light sound place line name
book word head side form room game door road tree fire land star wind rain food city
""".split()  # noqa: SIM905

_UNIQUE_PROMPTS = 1 << 24  # the head of a prompt counts up to this


class Prompts:
    """Token ids when the server's vocabulary size is known, and words otherwise."""

    def __init__(self, length: int, seed: int, vocab_size: int | None = None) -> None:
        self.length = length  # in tokens or words
        self._as_words = vocab_size is None
        self._alphabet = range(len(WORDS) if vocab_size is None else vocab_size)
        self._random = random.Random(seed)
        self._serial = self._random.randrange(_UNIQUE_PROMPTS)
        self._head_length = math.ceil(math.log(_UNIQUE_PROMPTS, max(2, len(self._alphabet))))

    def next(self) -> Prompt:
        # The head spells a serial number, lowest digit first: chance alone would repeat short prompts.
        self._serial += 1
        base, head_length = len(self._alphabet), min(self.length, self._head_length)
        symbols = [self._serial // base**place % base for place in range(head_length)]
        symbols += self._random.choices(self._alphabet, k=self.length - head_length)
        return " ".join([WORDS[symbol] for symbol in symbols]) if self._as_words else symbols
