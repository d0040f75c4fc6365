"""Where clients begin, so that a level is steady from its start, and like every other level.

At any moment a client is as likely to be at one turn of the traffic as at another, so more are in long
conversations than in short ones. Turns are dealt out evenly by their prompts' lengths.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from batchscope.loadgen.workloads.rows import Row
from batchscope.loadgen.workloads.sizes import sizes_of

SAMPLED_CONVERSATIONS = 2000
_ENOUGH_TURNS, _LEAST_CONVERSATIONS = 20_000, 16
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, however many there are


class Start(NamedTuple):
    prompt_tokens: float
    sample: int  # the conversation's place among those that were given
    turns_taken: int


class Starts:
    def __init__(self, conversations: Iterable[Sequence[Row]]) -> None:
        """Each row has its output_tokens."""
        self.conversations: list[Sequence[Row]] = []
        self._turns: list[Start] = []
        for sample, rows in enumerate(conversations):
            self.conversations.append(rows)
            self._turns += [Start(size.prompt, sample, at) for at, size in enumerate(sizes_of(rows, 1))]
            if len(self._turns) >= _ENOUGH_TURNS and sample >= _LEAST_CONVERSATIONS:
                break
        self._turns.sort()

    def of(self, client: int) -> Start:
        return self._turns[int((0.5 + client * _GOLDEN) % 1 * len(self._turns))]
