"""One conversation: each turn's request, made from the turns and the replies before it."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from batchscope.loadgen.protocols.base import Job, Prompt
from batchscope.loadgen.workloads.prompts import Prompts, as_prompt
from batchscope.loadgen.workloads.rows import Message, Row
from batchscope.records.load import RequestRecord

_MOST_REMEMBERED = 1 << 19


@dataclass(slots=True)
class Piece:
    role: str
    content: Prompt
    tokens: int
    key: int | None = None  # pieces with one key are the same, in any conversation
    joint: str = " "  # that parts it from the text before
    whole: dict[str, Any] | None = None
    is_message: bool = False  # it is not merged with its neighbours


@dataclass(frozen=True, kw_only=True)
class Wording:
    """What the conversations of a level share."""

    made_up: Prompts
    count: Callable[[str], int]
    is_chat: bool
    encode: Callable[[str], list[int]] | None = None  # where all goes as token ids
    added_tokens: int = 0
    # The beginnings that a cache could hold, each with its conversation if only one has sent it.
    sent: dict[int, int | None] = field(default_factory=dict)

    def made(self, role: str, tokens: int, key: str | None = None) -> Piece:
        symbols = self.made_up.distinct(tokens) if key is None else self.made_up.shared(key, tokens)
        return Piece(role, as_prompt(symbols), tokens, None if key is None else _key(key, tokens))

    def written(self, role: str, text: str, joint: str = "\n") -> Piece:
        if self.encode:
            return Piece(role, ids := self.encode(text), len(ids), _key(text))
        return Piece(role, text, self.count(text), _key(text, _key(role)), joint)


@dataclass(slots=True)
class Conversation:
    rows: Sequence[Row]  # each has its output_tokens
    wording: Wording
    pieces: list[Piece]  # that it begins with, and then all that was said
    key: str = ""  # of its blocks and its head
    head: str = ""  # put before its first text
    number: int | None = None  # None where requests stand alone
    turns_taken: int = 0
    _cached: int = 0  # of the pieces, those that the server has seen
    _surplus: int | None = None  # tokens that the server counts beyond the pieces'
    _blocks: Sequence[int] = ()
    _options: dict[str, Any] | None = None

    @property
    def next_row(self) -> Row | None:
        return self.rows[self.turns_taken] if self.turns_taken < len(self.rows) else None

    def skip(self, turns: int) -> None:
        """As if they had been taken, with their recorded replies or made-up ones."""
        for row in self.rows[:turns]:
            if not (row.blocks and self.rows[self.turns_taken + 1].blocks):
                self._add(row)
                self._add_reply(row, row.reply if not row.calls else "", row.output_tokens or 1)
            self.turns_taken += 1

    def job(self) -> Job:
        row, wording = self.rows[self.turns_taken], self.wording
        self._add(row)
        self.turns_taken += 1
        tokens = sum(piece.tokens for piece in self.pieces) + self._added_tokens
        is_chat = wording.is_chat and (row.messages or self.number is not None or self._options)
        reusable_tokens, shared_tokens, shared_key = self._sent_before(row, tokens)
        return Job(
            prompt="" if is_chat else _joined(self.pieces),
            max_tokens=row.output_tokens or 1,
            input_tokens=tokens,
            chat={"messages": list(_messages(self.pieces))} | (self._options or {}) if is_chat else None,
            reusable_tokens=reusable_tokens,
            shared_tokens=shared_tokens if self.number is not None else 0,
            shared_key=shared_key if self.number is not None else 0,
            conversation=self.number,
            turn=None if self.number is None else self.turns_taken,
        )

    def hear(self, answer: Prompt, record: RequestRecord) -> None:
        """A request that failed leaves nothing to go on from."""
        if self._surplus is None and record.reusable_tokens and record.asked_input_tokens:
            # Until the server has counted a prompt, its text's length is an estimate.
            counted = record.input_tokens or record.asked_input_tokens
            record.reusable_tokens = round(record.reusable_tokens * counted / record.asked_input_tokens)
        if record.failure:
            self.turns_taken = len(self.rows)
        if self.next_row:
            self._surplus = (record.input_tokens or 0) - sum(piece.tokens for piece in self.pieces)
            row, has_reasoned = (
                self.rows[self.turns_taken - 1],
                record.reasoning_chunks or record.unstreamed_tokens,
            )
            tokens = record.output_tokens
            if has_reasoned and answer and isinstance(answer, str):  # clients send only the answer back
                tokens = self.wording.count(answer)
            self._cached = len(self.pieces) + bool(answer and not (has_reasoned or row.calls))
            self._add_reply(row, answer, max(1, tokens))

    @property
    def _added_tokens(self) -> int:
        if self._surplus is not None:
            return self._surplus
        return 0 if self.rows[0].prompt else self.wording.added_tokens + self._tools_tokens

    @property
    def _tools_tokens(self) -> int:
        return self.wording.count(str(self._options)) if self._options and self.wording.is_chat else 0

    def _add(self, row: Row) -> None:
        wording = self.wording
        self._options = row.options or self._options
        if row.options and not wording.is_chat:
            self._add_text(Message("system", msgspec.json.encode(row.options).decode()))
        for message in row.messages:
            self._add_text(message)
        if isinstance(row.prompt, str):
            self._add_text(Message("user", row.prompt))
        elif row.prompt:
            self.pieces.append(Piece("user", row.prompt, len(row.prompt)))
        elif row.blocks and row.input_tokens:
            self._add_blocks(row, max(1, row.input_tokens - self._added_tokens))
        elif row.input_tokens:
            self._grow_to(max(1, row.input_tokens - self._added_tokens), row.kept_tokens)
        elif row.new_tokens:
            self.pieces.append(wording.made("user", row.new_tokens))

    def _add_text(self, message: Message) -> None:
        text, whole = message.text, message.whole
        if self.head and not self.pieces:
            text, whole = f"{self.head} {text}", whole and _with_head(whole, self.head)
        piece = self.wording.written(message.role, text)
        piece.whole, piece.is_message = whole, True
        self.pieces.append(piece)

    def _add_reply(self, row: Row, answer: Prompt | None, tokens: int) -> None:
        """Later messages answer the recorded tool calls, so those stay."""
        wording = self.wording
        if row.calls and wording.is_chat:
            piece = wording.written("assistant", f"{answer}{msgspec.json.encode(row.calls).decode()}")
            piece.whole = {"role": "assistant", "content": answer or "", **row.calls}
        elif row.calls:
            piece = wording.written("assistant", row.reply or "")
        elif answer and isinstance(answer, str) and wording.encode:
            piece = wording.written("assistant", answer)
        else:
            piece = (
                Piece("assistant", answer, tokens, joint="") if answer else wording.made("assistant", tokens)
            )
        self.pieces.append(piece)

    def _add_blocks(self, row: Row, tokens: int) -> None:
        """The trace says what a prompt holds, so no reply is in it. Only what changed is spelled again."""
        size = row.block_tokens
        blocks = row.blocks[: -(-tokens // size)]
        same = sum(
            1 for _ in itertools.takewhile(lambda x: x[0] == x[1], zip(self._blocks, blocks, strict=False))
        )
        same = min(same, tokens // size)
        del self.pieces[same:]
        scope = f"{self.key} {self.rows[0].entry * row.has_own_blocks}"
        for at, block in enumerate(blocks[same:], same):
            self.pieces.append(self.wording.made("user", min(size, tokens - at * size), f"{scope} {block}"))
        if (rest := tokens - len(blocks) * size) > 0:
            self.pieces.append(self.wording.made("user", rest))
        self._blocks, self._cached = blocks[: tokens // size], min(self._cached, same)

    def _grow_to(self, tokens: int, kept_tokens: int | None) -> None:
        """What is kept of the last prompt, then the reply if there is room, then new words."""
        reply = self.pieces.pop() if self.pieces and self.pieces[-1].role == "assistant" else None
        before = len(self.pieces)
        kept = (
            tokens - 1 if kept_tokens is None else min(max(0, kept_tokens - self._added_tokens), tokens - 1)
        )
        total = sum(piece.tokens for piece in self.pieces)
        if total > kept:
            while self.pieces and total > kept:
                total -= (last := self.pieces.pop()).tokens
            if last.role == "user" and kept > total:
                symbols = last.content.split(" ") if isinstance(last.content, str) else last.content
                self.pieces.append(Piece("user", as_prompt(symbols[: kept - total]), kept - total))
                total = kept
            before = -1
        if reply and self.pieces and total + reply.tokens < tokens:
            self._cached = min(self._cached, len(self.pieces) + (len(self.pieces) == before))
            self.pieces.append(reply)
            total += reply.tokens
        else:
            self._cached = min(self._cached, len(self.pieces))
        self.pieces.append(self.wording.made("user", tokens - total))
        self._blocks = ()

    def _sent_before(self, row: Row, tokens: int) -> tuple[int | None, int, int]:
        """The prompt's tokens that any conversation began with, those that another did, and their key."""
        if row.prompt and self.number is None:  # what a lone prompt shares is not known
            return None, 0, 0
        sent, beginning = self.wording.sent, _key(str(self._options))
        if len(sent) > _MOST_REMEMBERED:
            sent.clear()
        known = shared = shared_key = 0
        for at, piece in enumerate(itertools.takewhile(lambda piece: piece.key is not None, self.pieces)):
            beginning = hash((beginning, piece.key))
            known += known == at and beginning in sent
            if sent.setdefault(beginning, self.number) != self.number:
                sent[beginning], shared, shared_key = None, at + 1, beginning & 0xFFFFFFFF
        around = self._tools_tokens if self._surplus is None else self._surplus

        def tokens_in(pieces: int) -> int:
            own = sum(piece.tokens for piece in self.pieces[:pieces])
            return max(0, min(tokens - 1, own + around * bool(own)))

        return tokens_in(max(known, self._cached)), tokens_in(shared), shared_key


def _key(text: str, beside: int = 0) -> int:
    """The same in every process."""
    return hash((zlib.crc32(text.encode(errors="surrogatepass")), len(text), beside))


def _joined(pieces: Sequence[Piece]) -> Prompt:
    if len(pieces) == 1:
        return pieces[0].content
    contents: list[Any] = [piece.content for piece in pieces]
    if isinstance(contents[0], list):
        return list(itertools.chain.from_iterable(contents))
    return "".join(
        [part for piece, text in zip(pieces, contents, strict=True) for part in (piece.joint, text)][1:]
    )


def _messages(pieces: Sequence[Piece]) -> Iterator[dict[str, Any]]:
    for _, group in itertools.groupby(pieces, lambda x: id(x) if x.is_message or x.whole else x.role):
        same = list(group)
        yield same[0].whole or {"role": same[0].role, "content": _joined(same)}


def _with_head(message: dict[str, Any], head: str) -> dict[str, Any]:
    content = message.get("content") or ""
    is_text = isinstance(content, str)
    return message | {
        "content": f"{head} {content}" if is_text else [{"type": "text", "text": head}, *content]
    }
