"""The requests that one process sends, made up or from a file."""

import itertools
import math
import random
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from batchscope.errors import InputError
from batchscope.loadgen.protocols.base import Job
from batchscope.loadgen.target import Target
from batchscope.loadgen.workloads import arrivals
from batchscope.loadgen.workloads.datasets import MOONCAKE_BLOCK_TOKENS, Dataset, Row, read_dataset
from batchscope.loadgen.workloads.lengths import Lengths
from batchscope.loadgen.workloads.prompts import WORDS, Prompts, as_prompt
from batchscope.loadgen.workloads.tokenizer import Tokenizer
from batchscope.records.choices import Device
from batchscope.records.load import Plan
from batchscope.records.settings import LoadSettings

WARMUP_OUTPUT_TOKENS = 4
_USUAL_TOKENS, _CPU_TOKENS = 128, 32
_CHARACTERS_PER_TOKEN = 4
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
        is_cache_empty: bool = False,
    ) -> None:
        """Workers have a lane each, and so prompts of their own. One that joins late has a lane beyond.

        `dataset` is the load's, if it has been read already. An empty cache takes its first pass as it is.
        """
        self._load, self._takes_ids, self._lane, self._lanes = load, target.takes_token_ids, lane, lanes
        info = target.engine_info
        usual = _CPU_TOKENS if info and info.device is Device.CPU else _USUAL_TOKENS
        self.isl = Lengths.parse(load.isl or usual, "--isl")
        self.osl = Lengths.parse(load.osl or usual, "--osl")
        self.tokenizer = tokenizer = Tokenizer(load.tokenizer) if load.tokenizer else None
        self.dataset = dataset or (read_dataset(Path(load.dataset)) if load.dataset else Dataset([], 0))
        self.rows, self._is_cache_empty = self.dataset.rows, is_cache_empty
        if load.prefix_tokens >= self.isl.mean:
            raise InputError(f"--prefix-tokens is part of --isl, so it must be below {self.isl.mean:,.0f}.")
        words = [word for word in WORDS if not tokenizer or tokenizer.count(f"{word} {word}") == 2]
        self._words = Prompts(words if len(words) > 1 else WORDS, prompt_seed, lane, _MOST_LANES)
        ids = range(info.vocab_size) if info else _ORDINARY_IDS
        self._ids = Prompts(ids, prompt_seed, lane, _MOST_LANES)
        self._made_up = self._ids if info and self._takes_ids else self._words  # ids make a length exact

    @property
    def is_trace(self) -> bool:
        return bool(self.rows) and self.rows[0].offset_s is not None

    @cached_property
    def mean_output_tokens(self) -> float:
        rows = self.rows[:100]
        return (
            sum(self._output_tokens(row, random.Random(0)) for row in rows) / len(rows)
            if rows
            else self.osl.mean
        )

    def jobs(self, plan: Plan) -> Iterator[Job]:
        """For ever. Each level draws the same lengths, so that levels can be compared."""
        rng = random.Random(f"{self._load.seed or 0} {self._lane}")
        for index in itertools.count(plan.first_row + self._lane, self._lanes):
            if self.rows and not plan.is_warmup:
                lap, place = divmod(index, len(self.rows))
                yield self._of_row(self.rows[place], lap, plan, rng)
            else:
                yield self._make_up(plan, rng)

    def arrivals(self, plan: Plan) -> Iterator[tuple[float, Job]]:
        """This worker's part of an open loop. All the workers draw one schedule."""
        load, rng = self._load, random.Random(self._load.seed or 0)
        if plan.speedup:
            offsets_s: Iterator[float] = ((row.offset_s or 0) / plan.speedup for row in self.rows)
        else:
            rate = plan.rate or 1
            count = plan.requests or math.ceil(rate * (plan.duration_s or sys.maxsize))
            offsets_s = arrivals.offsets_s(load.arrivals, rate, load.burst_size, load.seed or 0, count)
        jobs = self.jobs(plan)
        for index, offset_s in itertools.islice(enumerate(offsets_s), plan.part, plan.requests, plan.parts):
            if plan.duration_s and offset_s >= plan.duration_s:
                return
            if plan.speedup:
                yield offset_s, self._of_row(self.rows[index], 0, plan, rng)
            else:
                yield offset_s, next(jobs)

    def _make_up(self, plan: Plan, rng: random.Random) -> Job:
        load, prompts = self._load, self._made_up
        length, output = self.isl.draw(rng), self.osl.draw(rng)
        own = max(1, length - plan.added_tokens)
        prefix = (
            prompts.shared(f"prefix {rng.randrange(load.prefixes)}", min(load.prefix_tokens, own - 1))
            if load.prefix_tokens
            else []
        )
        prompt = as_prompt(prefix + prompts.distinct(own - len(prefix)))
        return Job(prompt, min(output, WARMUP_OUTPUT_TOKENS) if plan.is_warmup else output, length)

    def _of_row(self, row: Row, lap: int, plan: Plan, rng: random.Random) -> Job:
        """Each pass over the file has its own head, so rows share prefixes as in the file and no more."""
        prompt, output = row.prompt, self._output_tokens(row, rng)
        is_reused = self._load.reuse_prompts or (self._is_cache_empty and not lap)
        is_late = self._lane >= self._lanes
        key = "" if is_reused else f"{plan.level} {plan.requests} {lap} {self._lane * is_late}"
        if isinstance(prompt, list) and not self._takes_ids and self.tokenizer:
            prompt = self.tokenizer.decode(prompt)
        if isinstance(prompt, str):
            prompt = prompt if is_reused else f"{as_prompt(self._words.head(key))} {prompt}"
            return Job(prompt, output, self.count_tokens(prompt))
        if prompt and self._takes_ids:
            own_head = prompt[: self._ids.head_length]  # ids are replaced, so that the length stays exact
            head = own_head if is_reused else self._ids.head(f"{key} {own_head}")[: len(own_head)]
            return Job(head + prompt[len(head) :], output, len(prompt))
        length = len(prompt) if prompt else row.input_tokens or 1
        own = max(1, length - plan.added_tokens)
        symbols: list[Any] = []
        for block in row.blocks:
            symbols += self._made_up.shared(f"{key} {block}", min(MOONCAKE_BLOCK_TOKENS, own - len(symbols)))
        return Job(as_prompt(symbols + self._made_up.distinct(own - len(symbols))), output, length)

    def _output_tokens(self, row: Row, rng: random.Random) -> int:
        recorded = row.output_tokens or (self.count_tokens(row.reply) if row.reply else None)
        return recorded if recorded and self._load.osl is None else self.osl.draw(rng)

    def count_tokens(self, text: str) -> int:
        return max(1, self.tokenizer.count(text) if self.tokenizer else len(text) // _CHARACTERS_PER_TOKEN)
