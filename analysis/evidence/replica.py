"""One start of one engine: its samples in order, and the facts that hold for all of them."""

import itertools
import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

from msgspec import structs

from batchscope.analysis.servers import SERVERS
from batchscope.analysis.servers.base import ServerDefinition
from batchscope.records.choices import Policy
from batchscope.records.server_log import EventKind, GpuSample, Sample, ServerLog
from batchscope.records.server_settings import ServerSettings

STEADY = 1.5  # a batch that changed by less than this factor is one batch
_TAIL = 64
_LEAST_COARSE_STEP_S = 2  # whole-second timestamps show only steps this long


@dataclass(frozen=True, eq=False)
class Replica:
    log: ServerLog

    @property
    def settings(self) -> ServerSettings:
        return self.log.settings

    @cached_property
    def server(self) -> ServerDefinition:
        usual = SERVERS[self.log.server]
        return usual.as_set(usual, self.settings)

    @cached_property
    def samples(self) -> list[Sample]:
        kept = self.log.samples
        # However a log was thinned, how it ends matters.
        tail = [sample for sample in self.log.recent[-_TAIL:] if kept and sample.line > kept[-1].line]
        samples = _oldest_first(kept + tail)
        if self.num_micro_batches > 1:
            samples = _sum_micro_batches(samples, self.num_micro_batches)
        if (draft := self.settings.draft_tokens) and self.server.mixes_steps:  # some logs leave drafts out
            samples = [
                structs.replace(
                    s, tokens=s.tokens and max(s.tokens, (s.context_tokens or 0) + (1 + draft) * s.generating)
                )
                for s in samples
            ]
        _add_step_times(samples)
        _add_claimed_usage(samples, self.settings)
        return samples

    @cached_property
    def mean_batches(self) -> dict[int, float]:
        """By a sample's id, the batch behind its rates.

        A rate is a mean since the one before, and a gauge is of an instant. So the two go together only where
        the gauge hardly moved meanwhile, or in a paste of one line, where nothing can tell.
        """
        found, since = {}, []
        for sample in self.samples:
            since.append(sample.scheduled)
            if sample.output_tokens_per_s is not None:
                if 0 < max(since) <= STEADY * min(since) and (since[1:] or not self.samples[1:]):
                    found[id(sample)] = fmean(since)
                since = [sample.scheduled]
        return found

    @cached_property
    def num_micro_batches(self) -> int:
        return 1 + max((sample.micro_batch or 0 for sample in self.log.samples), default=0)

    @cached_property
    def reserves(self) -> bool:
        if self.settings.policy:
            return self.settings.policy is not Policy.MAX_UTILIZATION and self.server.reserves
        return self.server.reserves and not any(s.paused and s.iteration is not None for s in self.samples)

    @property
    def pool_tokens(self) -> int | None:
        return None if self.settings.fullest_pool else self.settings.kv_tokens or self.settings.kv_token_cap

    @cached_property
    def most_active(self) -> int:
        return max((sample.active for sample in self.samples), default=0)

    @cached_property
    def most_tokens(self) -> int:
        return max((sample.tokens or 0 for sample in self.samples), default=0)

    @cached_property
    def longest_prompt_tokens(self) -> float:
        """A lower bound: a step gives only the mean of its prompts."""
        means = (
            s.context_tokens / s.context_requests
            for s in self.samples
            if s.context_requests and s.context_tokens
        )
        return max(means, default=0)

    @cached_property
    def mixes_prefill_and_decode(self) -> bool:
        return any(sample.context_requests and sample.generating for sample in self.samples)

    @cached_property
    def light_step(self) -> tuple[int, float] | None:
        """The fewest tokens that a timed step held, and the usual time of such a step in ms."""
        timed = []
        for sample, following in itertools.zip_longest(self.samples, self.samples[1:]):
            if sample.tokens and sample.step_ms:
                # With overlap a step's time includes the launch of the next, which is long for a prefill.
                holds_launch = following is not None and following.context_requests
                timed.append((sample.tokens, (holds_launch and sample.device_ms) or sample.step_ms))
        if not timed:
            return None
        fewest = min(timed)[0]
        return fewest, median(ms for tokens, ms in timed if tokens == fewest)

    @cached_property
    def gpus_in_order(self) -> tuple[list[GpuSample], list[float]]:
        gpus = sorted(self.log.gpus, key=lambda sample: sample.time_s or 0)
        return gpus, [sample.time_s or 0 for sample in gpus]

    @cached_property
    def top_clock_mhz(self) -> float:
        return max((max(s.max_clock_mhz or 0, s.clock_mhz or 0) for s in self.log.gpus), default=0)

    def best_hit_rate_until(self, line: int) -> float:
        return next((rate for at, rate in reversed(self._record_hit_rates) if at <= line), 0.0)

    @cached_property
    def _record_hit_rates(self) -> list[tuple[int, float]]:
        records = [(0, 0.0)]
        for line, rate in sorted((s.line, s.hit_rate) for s in self.samples if s.active and s.hit_rate):
            records += [(line, rate)] * (rate > records[-1][1])
        return records

    def between(self, start_s: float, end_s: float) -> list[Sample]:
        samples = self.samples
        first = bisect_left(samples, start_s, key=lambda sample: sample.time_s or 0)
        return samples[first : bisect_right(samples, end_s, key=lambda sample: sample.time_s or 0)]

    @property
    def name(self) -> str:
        return self.log.replica

    def place(self, line: int) -> str:
        return self.log.place(line)


def were_up_together(quiet: ServerLog, other: ServerLog) -> bool:
    """Both show their start, and each began before the other's last sign of life."""
    if not (quiet.life and other.life) or any(event.kind is EventKind.CRASH for event in quiet.events):
        return False
    if quiet.source == other.source and not (quiet.engine and host_of(quiet) != host_of(other)):
        return False
    ends_s = [
        max(life.ready_s, life.stopped_s or 0, *(s.time_s or 0 for s in log.samples[-1:]))
        for log, life in ((quiet, quiet.life), (other, other.life))
    ]
    return max(quiet.life.started_s, other.life.started_s) <= min(ends_s)


def host_of(log: ServerLog) -> str:
    return re.sub(r" ?(?:pid=\d+|engine \d+|DP\d+)", "", log.engine)


def _oldest_first(samples: list[Sample]) -> list[Sample]:
    """Log viewers export the newest line first."""
    keys = [(s.time_s or 0, s.iteration or 0) for s in samples]
    falls = sum(later < earlier for earlier, later in itertools.pairwise(keys))
    return samples[::-1] if 2 * falls >= len(samples) and falls else samples


def _sum_micro_batches(samples: list[Sample], count: int) -> list[Sample]:
    """A pipeline's step shows one of several batches in flight. The others are running too, not waiting."""
    latest: dict[int | None, Sample] = {}
    summed = []
    for sample in samples:
        latest[sample.micro_batch] = sample
        if len(latest) == count:
            others = sum(other.scheduled for other in latest.values() if other is not sample)
            moved = min(others, sample.waiting or 0)
            waiting = None if sample.waiting is None else sample.waiting - moved
            summed.append(structs.replace(sample, scheduled=sample.scheduled + moved, waiting=waiting))
    return summed


def _add_step_times(samples: list[Sample]) -> None:
    """The gap to the step before gives the time, if a request carried over and so kept the engine busy."""
    precise = any(sample.time_s and sample.time_s % 1 for sample in samples[:8])
    for before, sample in itertools.pairwise(samples):
        if sample.step_ms is not None or sample.time_s is None or before.time_s is None:
            continue
        follows = before.iteration is not None and sample.iteration == before.iteration + 1
        gap_s = sample.time_s - before.time_s
        carried_over = (
            sample.context_requests is not None and before.active and (sample.generating or before.waiting)
        )
        if follows and carried_over and (gap_s > 0 if precise else gap_s >= _LEAST_COARSE_STEP_S):
            sample.step_ms = gap_s * 1e3


def _add_claimed_usage(samples: list[Sample], settings: ServerSettings) -> None:
    """Where a server gives only what its batch may come to write, the lengths say how much is real."""
    pool = settings.kv_tokens or settings.kv_token_cap
    prompt, asked, generated = settings.prompt_tokens, settings.output_tokens, settings.generated_tokens
    written = min(1.0, (prompt + generated) / (prompt + asked)) if prompt and asked and generated else 1.0
    for sample in samples:
        if pool and sample.kv_claimed_tokens is not None:
            claimed = min(1.0, sample.kv_claimed_tokens / pool)
            sample.kv_usage, sample.kv_reserved = claimed * written, claimed * (1 - written)
