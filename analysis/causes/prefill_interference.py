"""Long prompts stall the requests that are decoding.

It is told from a device that is simply full by who suffers: here more requests are stalled in mid-reply than
are queued for their first token.
"""

import itertools
import math
from dataclasses import replace
from statistics import median

from batchscope.analysis.causes.base import (
    FULL_DEVICE,
    MAJOR,
    NOTABLE,
    Assessment,
    Branch,
    Fix,
    TimeLost,
    cause,
    counted,
    suspected,
)
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.window import MANY_SAMPLES, NEAR, Window, typical
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample

_PAUSE_MS = 300
_LONGER = 15  # than a step that only decodes
_CHUNK_TOKENS = 2048
_CONFIRM = "output no longer drops while prompts are prefilled, and ITL's p99 falls"

_Stalls = tuple[list[Sample], float, str]  # with their share of the requests' time, and in words


@cause(Cause.PREFILL_INTERFERENCE, Branch.SLOW_STEPS)
def assess(window: Window) -> Assessment | None:
    if not window.samples or window.is_from_clients:
        return _of_settings(window)
    found = max(
        filter(None, (find(window) for find in (_in_rates, _in_steps, _between_decodes))),
        key=lambda each: each[1],
        default=None,
    )
    # People paste the bad moment with what is around it.
    if found is None or found[1] < (NOTABLE if len(window.replica.samples) < MANY_SAMPLES else MAJOR):
        return None
    samples, share, evidence = found
    sample, fixed = typical(samples), steps.fixed_cost(window)
    is_just_full = fixed and fixed.share < FULL_DEVICE and share < 0.5
    if is_just_full or (sample.waiting or 0) > sample.generating:
        return None
    return Assessment(
        TimeLost(min(share, NEAR)),
        f"{counted(sample.generating, 'running request')} stalled while prompts were prefilled",
        [evidence],
        _fix(window, chunks_mix=not _sits_out(sample)),
        _CONFIRM,
        Confidence.LIKELY if len(samples) > 1 else Confidence.POSSIBLE,
        samples=samples,
    )


def _in_rates(window: Window) -> _Stalls | None:
    """A rate also falls when requests have only just come, so they must be there at both of its ends."""
    rated = [
        (s, ms)
        for s in window.busy
        if s.prompt_tokens_per_s is not None
        and s.scheduled > 1
        and (s.mean_step_tokens or math.inf) > steps.RIDGE_TOKENS
        and (ms := steps.step_ms(window, s))
    ]
    if not rated or window.has_steps:
        return None
    usage = {id(later): earlier.kv_usage for earlier, later in itertools.pairwise(window.busy)}
    steps_ms = [1e3 * s.scheduled / s.output_tokens_per_s for s in window.busy if s.output_tokens_per_s]
    quickest_ms = min(filter(None, steps_ms), default=math.inf)
    least_ms = min(max(_PAUSE_MS / 2, quickest_ms / MAJOR), _LONGER * _PAUSE_MS / 2)

    def is_prefilling(sample: Sample) -> bool:
        """Some servers count a prompt only when it is done, but its blocks show at once."""
        writes = (sample.kv_usage or 0) > (usage.get(id(sample)) or 1)
        return NOTABLE * (sample.prompt_tokens_per_s or 0) > (sample.output_tokens_per_s or 0) or (
            writes and not sample.prompt_tokens_per_s
        )

    if not (stalled := [sample for sample, ms in rated if ms >= least_ms and is_prefilling(sample)]):
        return None
    sample = typical(stalled)
    meanwhile = (
        f"{sample.prompt_tokens_per_s:,.0f} prompt tokens/s were computed"
        if sample.prompt_tokens_per_s
        else "KV usage rose"
    )
    share = sum(s.scheduled for s in stalled) / sum(s.scheduled for s in window.busy)
    return stalled, share, f"output fell to {sample.output_tokens_per_s:,.1f} tokens/s while {meanwhile}"


def _in_steps(window: Window) -> _Stalls | None:
    timed = [(s, s.step_ms) for s in window.busy if s.step_ms and s.generating]
    decodes = [ms for sample, ms in timed if sample.context_requests == 0]
    least_ms = max(_PAUSE_MS, _LONGER * median(decodes)) if decodes else 2 * _PAUSE_MS
    long = [(sample, ms) for sample, ms in timed if sample.context_requests and ms >= least_ms]
    if len(long) < (1 if 2 * len(timed) >= len(window.busy) else 2):
        return None
    stalled_ms, total_ms = (sum(sample.generating * ms for sample, ms in group) for group in (long, timed))
    usual = f", against {median(decodes):,.0f} ms for one that only decodes" if decodes else ""
    return (
        [s for s, _ in long],
        stalled_ms / total_ms,
        f"a step that prefills takes {median(ms for _, ms in long):,.0f} ms{usual}",
    )


def _between_decodes(window: Window) -> _Stalls | None:
    """For a server whose running requests sit its prefill steps out. Its clock may have whole seconds."""
    runs: list[tuple[float, list[Sample]]] = []
    for sits_out, group in itertools.groupby(window.busy, _sits_out):
        run = list(group)
        seconds = (run[-1].time_s or 0) - (run[0].time_s or 0)
        # A batch that grows from nothing is a burst of arrivals, and none of it had begun to decode.
        if sits_out and len(run) > 2 and seconds >= 2 and 2 * run[0].generating >= run[-1].generating:
            runs.append((seconds, run))
    if not runs:
        return None
    times_s = [sample.time_s for sample in window.busy if sample.time_s]
    seconds, run = max(runs, key=lambda each: each[0])
    evidence = f"{len(run):,} prefill steps ran for {seconds:,.0f} s with no decode step between"
    return (
        [s for _, run in runs for s in run],
        sum(each[0] for each in runs) / (max(times_s) - min(times_s)),
        evidence,
    )


def _sits_out(sample: Sample) -> bool:
    return (
        sample.generating > 0
        and sample.tokens == sample.context_tokens
        and 2 * (sample.tokens or 0) >= _CHUNK_TOKENS
    )


def _of_settings(window: Window) -> Assessment | None:
    settings, prompt = window.settings, window.settings.prompt_tokens or 0
    is_whole = settings.chunked_prefill is False
    tokens = prompt if is_whole else min(prompt, settings.max_num_tokens or 0)
    if tokens < _CHUNK_TOKENS * (2 if is_whole else 8) or (window.demand or 0) < 2 or window.held:
        return None
    name = "chunked_prefill" if is_whole else "max_num_tokens"
    setting = "chunked prefill is off" if is_whole else f"the budget is {settings.max_num_tokens:,}"
    summary = f"a step may prefill {tokens:,} tokens of one prompt, which stalls the running requests"
    return suspected(
        name, summary, [setting + settings.source_of(name)], _fix(window, chunks_mix=True), _CONFIRM
    )


def _fix(window: Window, *, chunks_mix: bool) -> Fix:
    """Where chunks already share steps with decoding, what is left is to make them smaller."""
    budget, knob = window.server.max_num_tokens, window.server.chunking
    value = max(1, min(_CHUNK_TOKENS, (window.settings.max_num_tokens or 2 * _CHUNK_TOKENS) // 2))
    if window.settings.chunked_prefill and chunks_mix and budget.name:
        knob = replace(budget, advice=f"lower {budget.name} to {{value}}")
    fix = Fix.of(
        knob,
        value,
        "; long prompts then take a little longer to their first token",
        deployment=lambda before: replace(
            before, max_num_tokens=value, chunked_prefill=True, mixed_steps=True
        ),
        bounds_pauses=True,
    )
    return replace(fix, value=value if knob.name == budget.name else None)
