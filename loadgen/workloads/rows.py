"""Requests as a file or the flags describe them, before they are put into words."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

MOST_TOKENS = 10_000_000
CHARACTERS_PER_TOKEN = 4
MOONCAKE_BLOCK_TOKENS = 512


class Message(Struct, gc=False):
    role: str
    text: str  # with its tool calls, as JSON
    whole: dict[str, Any] | None = None  # as the file has it, if that is more than a role and a text
    has_media: bool = False


class Row(Struct, gc=False):
    """One turn. It has a prompt, messages, or only a length."""

    prompt: str | list[int] | None = None
    input_tokens: int | None = None  # of the whole prompt
    output_tokens: int | None = None
    reply: str | None = None  # a recorded one, whose length is to be asked for
    offset_s: float | None = None  # from the trace's start; of a later turn, from the one before
    blocks: list[int] = []  # rows whose blocks begin alike share that prefix
    entry: int = 0  # its place in the file, from 1
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    has_own_blocks: bool = False  # another conversation's ids mean other text
    is_whole: bool = False  # its format never gives input_tokens as what a turn adds
    new_tokens: int | None = None  # that it adds to its conversation
    kept_tokens: int | None = None  # of the last turn's prompt and reply. None is all
    messages: tuple[Message, ...] = ()  # that it adds
    calls: dict[str, Any] | None = None  # of tools, in the recorded reply, which later messages answer
    options: dict[str, Any] | None = None  # its tools
    think_s: float | None = None  # before it
    session: str | None = None
    turn: int = 0  # its place in that session, where the file says
    later: "tuple[Row, ...]" = ()  # the rest of the conversation that it begins

    @property
    def turns(self) -> "tuple[Row, ...]":
        return self, *self.later

    @property
    def pause_s(self) -> float:
        """Before a later turn. Where only its time is known, the reply before it takes a part of this."""
        return (self.offset_s if self.think_s is None else self.think_s) or 0.0

    @property
    def is_empty(self) -> bool:
        has_prompt = self.prompt or self.input_tokens or self.new_tokens or self.messages
        return not has_prompt or self.output_tokens == 0


class Dataset(NamedTuple):
    rows: list[Row]  # each begins a conversation; in order of arrival, if they all have times
    num_empty: int

    @property
    def num_requests(self) -> int:
        return sum(len(row.later) for row in self.rows) + len(self.rows)

    @property
    def has_turns(self) -> bool:
        return any(row.later for row in self.rows)

    @property
    def needs_chat(self) -> bool:
        """Whether roles, tools or images would be lost in a plain prompt."""
        return any(row.messages for row in self.rows)

    def notices(self, name: str, *, has_osl: bool) -> Iterator[str]:
        if self.num_empty:
            yield f"{name}: left out {self.num_empty:,} entries with no prompt or no output."
        if any(turn.new_tokens and turn.session for row in self.rows for turn in row.later):
            yield f"{name}: its sessions' lengths do not grow, so each is taken to be what that turn adds."
        bare = [row.entry for row in self.rows if not all(x.output_tokens or x.reply for x in row.turns)]
        if bare and not has_osl:
            yield (
                f"{name}: {len(bare):,} of {len(self.rows):,} entries have no output_tokens, and get the "
                f"default --osl. The first is entry {min(bare):,}."
            )
