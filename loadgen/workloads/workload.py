"""The conversations that one process holds, made up or from a file. A lone request has one turn."""

import itertools
import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

from msgspec import structs

from batchscope.errors import InputError
from batchscope.loadgen.protocols.base import Job
from batchscope.loadgen.target import Target
from batchscope.loadgen.workloads import arrivals
from batchscope.loadgen.workloads.clients import Clients
from batchscope.loadgen.workloads.conversation import Conversation, Wording
from batchscope.loadgen.workloads.datasets import read_dataset
from batchscope.loadgen.workloads.lengths import Lengths, Pauses
from batchscope.loadgen.workloads.prompts import WORDS, Prompts, as_prompt
from batchscope.loadgen.workloads.rows import CHARACTERS_PER_TOKEN, Dataset, Row
from batchscope.loadgen.workloads.sizes import sizes_of, usual_pause_s
from batchscope.loadgen.workloads.starts import SAMPLED_CONVERSATIONS, Starts
from batchscope.loadgen.workloads.tokenizer import Tokenizer
from batchscope.records.choices import Device, WireProtocol
from batchscope.records.load import Plan
from batchscope.records.settings import LoadSettings

WARMUP_OUTPUT_TOKENS = 4
MOST_TURNS = 10_000
_USUAL_TOKENS, _CPU_TOKENS = 128, 32
_ORDINARY_IDS = range(300, 1300)  # no vocabulary is smaller, or has its special tokens here
_MOST_LANES = 1031  # a prime, so that a lane's heads still differ in their first symbol


class Workload:
    def __init__(
        self,
        load: LoadSettings,
        target: Target,
        prompt_seed: int,
        lane: int = 0,
        lanes: int = 1,
        dataset: Dataset | None = None,
        *,
        encode: Callable[[str], list[int]] | None = None,
    ) -> None:
        """Workers have a lane each, and so prompts of their own. One that joins late has a lane beyond.

        `dataset` is the load's, if it has been read already. With `encode`, all goes as token ids to an
        engine in this process. Its cache is empty, and so takes the first pass as it is.
        """
        self._load, self._takes_ids, self._lane, self._lanes = load, target.takes_token_ids, lane, lanes
        self._encode, self._is_chat = encode, target.protocol is WireProtocol.OPENAI_CHAT
        info = target.engine_info
        usual = _CPU_TOKENS if info and info.device is Device.CPU else _USUAL_TOKENS
        self.isl = Lengths.parse(load.isl or usual, "--isl")
        self.osl = Lengths.parse(load.osl or usual, "--osl")
        self.turns = Lengths.parse(load.turns, "--turns") if load.turns else None
        self._pauses = None if load.think_time is None else Pauses.parse(load.think_time, "--think-time")
        self.tokenizer = tokenizer = Tokenizer(load.tokenizer) if load.tokenizer else None
        self.dataset = dataset or (read_dataset(Path(load.dataset)) if load.dataset else Dataset([], 0))
        self.rows = self.dataset.rows
        self.usual_pause_s = usual_pause_s(load, self.dataset)
        self.has_turns = self.dataset.has_turns if self.rows else bool(self.turns)
        if self.turns and self.turns.mean > 1 and not self.has_turns:
            raise InputError(
                f"{load.dataset} holds lone requests, which --turns cannot make into conversations."
            )
        if load.prefix_tokens >= self.isl.mean and not self.turns:
            raise InputError(f"--prefix-tokens is part of --isl, so it must be below {self.isl.mean:,.0f}.")
        for turn in (turn for row in self.rows for turn in row.turns) if not self._is_chat else ():
            if any(message.has_media for message in turn.messages):
                raise InputError(
                    f"Entry {turn.entry:,} of {load.dataset} has an image or a sound, which only "
                    "--protocol openai-chat can send."
                )
        words = [word for word in WORDS if not tokenizer or tokenizer.count(f"{word} {word}") == 2]
        self._words = Prompts(words if len(words) > 1 else WORDS, prompt_seed, lane, _MOST_LANES)
        ids = range(info.vocab_size) if info else _ORDINARY_IDS
        self._ids = Prompts(ids, prompt_seed, lane, _MOST_LANES)
        # Ids make a length exact, but a reply over HTTP comes as text.
        self._sends_ids = self._takes_ids and bool(encode or not self.has_turns)
        self._made_up = self._ids if info and self._sends_ids else self._words
        self._numbers = itertools.count(lane, _MOST_LANES if lanes > 1 else 1)
        self._opened: Clients | None = None

    @property
    def is_trace(self) -> bool:
        return bool(self.rows) and self.rows[0].offset_s is not None

    @cached_property
    def mean_output_tokens(self) -> float:
        turns = [turn for row in self.rows[:100] for turn in row.turns]
        return fmean(self._output_tokens(x, random.Random(0)) for x in turns) if turns else self.osl.mean

    def clients(self, plan: Plan) -> Clients:
        """Each level draws the same lengths, so that levels can be compared."""
        opened, self._opened = self._opened, None
        if opened and opened.plan.level == plan.level and not plan.is_warmup:
            opened.plan = plan
            return opened
        if plan.opens:
            self._opened = self.clients(structs.replace(plan.opens, part=plan.part, parts=plan.parts))
            return self._opened
        seed, is_measured = f"{self._load.seed or 0} {self._lane}", not plan.is_warmup
        rng, has_turns = random.Random(seed), self.has_turns and is_measured
        wording = Wording(
            made_up=self._made_up,
            count=self.count_tokens,
            is_chat=self._is_chat,
            encode=self._encode,
            added_tokens=plan.added_tokens,
        )
        return Clients(
            plan,
            self._conversations(plan, wording, rng),
            has_turns,
            self._pauses if is_measured else None,
            random.Random(f"{seed} pauses"),
            partial(self._under_way, self._starts, plan, wording, rng, Counter()) if has_turns else None,
        )

    def jobs(self, plan: Plan) -> Iterator[Job]:
        """For ever, each conversation's first."""
        return (conversation.job() for conversation in self.clients(plan).conversations)

    def arrivals_s(self, plan: Plan) -> Iterator[float]:
        """This worker's part of an open loop. All the workers draw one schedule."""
        load = self._load
        if plan.speedup:
            offsets_s: Iterator[float] = ((row.offset_s or 0) / plan.speedup for row in self.rows)
        else:
            rate = plan.rate or 1
            count = plan.requests or math.ceil(rate * (plan.duration_s or sys.maxsize))
            offsets_s = arrivals.offsets_s(load.arrivals, rate, load.burst_size, load.seed or 0, count)
        for offset_s in itertools.islice(offsets_s, plan.part, plan.requests, plan.parts):
            if plan.duration_s and offset_s >= plan.duration_s:
                return
            yield offset_s

    def describe(self) -> str | None:
        """How many conversations the file has, how long they are, and how long it takes."""
        rows, parts = self.rows, []
        if self.dataset.has_turns:
            turns, longest = sorted(len(row.turns) for row in rows), sorted(map(self.longest_tokens, rows))
            parts.append(
                f"{len(rows):,} conversations of {turns[len(rows) // 2]:,} turns (at most {turns[-1]:,}), "
                f"which reach about {longest[len(rows) // 2]:,} tokens (at most {longest[-1]:,})"
            )
        lasts_s = max(
            (row.offset_s or 0) + sum(turn.pause_s for turn in row.later) for row in rows or [Row()]
        )
        if self.is_trace and not (self._load.concurrency or self._load.rate):
            speedup = min(self._load.speedup or (1,))
            seconds = min(lasts_s / speedup, self._load.duration_s or math.inf)
            more = " or more" * self.dataset.has_turns + ", less what --requests cuts" * bool(
                self._load.requests
            )
            parts.append(
                f"the replay takes {seconds:,.0f} s{more}" + f" at --speedup {speedup:g}" * (speedup != 1)
            )
        elif self.usual_pause_s and rows:
            parts.append(f"a client pauses for about {self.usual_pause_s:,.1f} s between turns")
        return "; ".join(parts) or None

    def refuse_longer_than(self, context_tokens: int | None) -> None:
        """Where lengths are stated. Text is left to the server to count."""
        if not (context_tokens and self.has_turns):
            return
        if self.turns and not self.rows:
            turns = self.turns.most or self.turns.mean
            tokens, which = (
                self._load.prefix_tokens + turns * (self.isl.mean + self.osl.mean),
                "A conversation",
            )
        else:
            stated = (
                (self.longest_tokens(row), row.entry) for row in self.rows if not (row.messages or row.prompt)
            )
            tokens, entry = max(stated, default=(0, 0))
            which = f"The conversation at entry {entry:,} of {self._load.dataset}"
        if tokens > context_tokens:
            raise InputError(
                f"{which} reaches {tokens:,.0f} tokens, and the model's context holds {context_tokens:,}. "
                "Give fewer --turns, or serve a longer context."
            )

    def longest_tokens(self, row: Row) -> int:
        """Of any of its turns, with the reply."""
        turns = row.turns[: round(self.turns.most) if self.turns and self.turns.most else None]
        sizes = sizes_of(turns, self.osl.mean, is_fixed=self._load.osl is not None)
        return round(max(size.prompt + size.output for size in sizes))

    def count_tokens(self, text: str) -> int:
        return max(1, self.tokenizer.count(text) if self.tokenizer else len(text) // CHARACTERS_PER_TOKEN)

    def _conversations(self, plan: Plan, wording: Wording, rng: random.Random) -> Iterator[Conversation]:
        for index in itertools.count(plan.part + (0 if plan.speedup else plan.first_row), plan.parts):
            if self.rows and not plan.is_warmup:
                lap, place = divmod(index, len(self.rows))
                is_fresh = self._encode and not lap
                is_late = self._lane >= self._lanes
                key = "" if is_fresh else f"{lap} {self._lane * is_late}"
                yield self._recorded(self._turns_of(self.rows[place], rng), key, plan, wording)
            else:
                yield self._make_up(self._made_up_turns(rng, is_warmup=plan.is_warmup), plan, wording, rng)

    def _under_way(
        self,
        starts: Starts,
        plan: Plan,
        wording: Wording,
        rng: random.Random,
        taken: Counter[int],
        client: int,
    ) -> Conversation:
        """Clients that begin in one recorded conversation each get a copy."""
        start = starts.of(client)
        turns = starts.conversations[start.sample]
        taken[start.sample] += 1
        conversation = (
            self._recorded(turns, f"under way {self._lane} {taken[start.sample]}", plan, wording)
            if self.rows
            else self._make_up(turns, plan, wording, rng)
        )
        conversation.skip(start.turns_taken)
        return conversation

    @cached_property
    def _starts(self) -> Starts:
        rng = random.Random(f"{self._load.seed or 0} starts")
        if not self.rows:
            return Starts(self._made_up_turns(rng) for _ in range(SAMPLED_CONVERSATIONS))
        rows = rng.sample(self.rows, min(len(self.rows), SAMPLED_CONVERSATIONS))
        return Starts(self._turns_of(row, rng) for row in rows)

    def _made_up_turns(self, rng: random.Random, *, is_warmup: bool = False) -> list[Row]:
        count = min(MOST_TURNS, self.turns.draw(rng)) if self.turns and not is_warmup else 1
        return [Row(new_tokens=self.isl.draw(rng), output_tokens=self.osl.draw(rng)) for _ in range(count)]

    def _turns_of(self, row: Row, rng: random.Random) -> list[Row]:
        turns = row.turns[: self.turns.draw(rng) if self.turns else None]
        return [structs.replace(turn, output_tokens=self._output_tokens(turn, rng)) for turn in turns]

    def _make_up(
        self, turns: Sequence[Row], plan: Plan, wording: Wording, rng: random.Random
    ) -> Conversation:
        load = self._load
        own = max(1, (turns[0].new_tokens or 1) - plan.added_tokens)
        shared = load.prefix_tokens if self.turns else min(load.prefix_tokens, own - 1)
        first = structs.replace(turns[0], new_tokens=own if self.turns else own - shared)
        if plan.is_warmup:
            first.output_tokens = min(first.output_tokens or 1, WARMUP_OUTPUT_TOKENS)
        key = f"prefix {rng.randrange(load.prefixes)}" if load.prefix_tokens else None
        pieces = [wording.made("system" if self.turns else "user", shared, key)] if shared else []
        return Conversation([first, *turns[1:]], wording, pieces, number=self._number(plan))

    def _recorded(self, turns: Sequence[Row], key: str, plan: Plan, wording: Wording) -> Conversation:
        """Each pass over the file has its own key, so rows share prefixes as in the file and no more."""
        key = f"{plan.level} {plan.requests} {key}" if key and not self._load.reuse_prompts else ""
        rows = [self._with_ids_spelled(row, key * (not at)) for at, row in enumerate(turns)]
        has_text = isinstance(rows[0].prompt, str) or rows[0].messages
        head = str(as_prompt(self._words.head(key))) if key and has_text else ""
        return Conversation(rows, wording, [], key, head, self._number(plan))

    def _number(self, plan: Plan) -> int | None:
        return next(self._numbers) if self.has_turns and not plan.is_warmup else None

    def _with_ids_spelled(self, row: Row, key: str) -> Row:
        ids = row.prompt
        if not isinstance(ids, list):
            return row
        if self._sends_ids:
            own_head = ids[: self._ids.head_length]  # ids are replaced, so that the length stays exact
            head = self._ids.head(f"{key} {own_head}")[: len(own_head)] if key else own_head
            return structs.replace(row, prompt=head + ids[len(head) :])
        if self.tokenizer:
            return structs.replace(row, prompt=self.tokenizer.decode(ids))
        return structs.replace(row, prompt=None, input_tokens=len(ids))

    def _output_tokens(self, row: Row, rng: random.Random) -> int:
        recorded = row.output_tokens or (self.count_tokens(row.reply) if row.reply else None)
        return recorded if recorded and self._load.osl is None else self.osl.draw(rng)
