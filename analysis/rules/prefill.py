"""prefill_interference: long prompts stall the requests that are decoding.

It is told from a device that is simply full by who suffers: here more requests are stalled in mid-reply than
are queued for their first token.
"""

import itertools
from statistics import median

from batchscope.analysis.knobs import Knob
from batchscope.analysis.period import MANY_SAMPLES, Period, typical
from batchscope.analysis.rules.base import Ceiling, Verdict, counted, from_setting, inferred
from batchscope.records.finding import Cause, Change, Confidence
from batchscope.records.server_log import Sample

_COLLAPSED = 0.3  # of the pace that requests had
_STALLED_TOKENS_PER_S = 0.5  # for each request
_SLOW_TOKENS_PER_S = 5
_PROMPT_HEAVY_RATIO = 10  # of prompt tokens to output tokens
_LONG_STEP_MS = 300
_LONG_STEP_RATIO = 15  # to a step that only decodes
_LONG_PAUSE_S = 2
_LEAST_SHARE = 0.3  # of the time that requests spent decoding
_LEAST_SHARE_OF_PASTE = 0.14  # people paste the bad moment with what is around it
_LONG_PROMPT_TOKENS = 4096
_ADVISED_CHUNK_TOKENS = 2048


def check(period: Period) -> Verdict | None:
    found = _collapsed_rates(period) or _long_steps(period) or _unbroken_prefills(period)
    if found is None:
        return None
    samples, evidence = found
    sample = typical(samples)
    if (sample.waiting or 0) > sample.generating:
        return None
    knob, value, fix, change = _advise(period, chunks_mix=not _sits_out(sample))
    return Verdict(
        cause=Cause.PREFILL_INTERFERENCE,
        confidence=Confidence.LIKELY if len(samples) > 1 else inferred(period),
        summary=f"{counted(sample.generating, 'running request')} stalled while prompts were prefilled",
        evidence=[evidence],
        knob=knob.name,
        value=value,
        fix=f"{fix}; long prompts then take a little longer to their first token",
        change=change,
        confirm="output no longer drops while prompts are prefilled, and ITL's p99 falls",
        samples=samples,
    )


def _collapsed_rates(period: Period) -> tuple[list[Sample], str] | None:
    rated = [
        s for s in period.busy if s.scheduled and None not in (s.output_tokens_per_s, s.prompt_tokens_per_s)
    ]
    if not rated:
        return None
    collapsed, baseline = [], rated[0]
    for before, sample in itertools.pairwise(rated):
        stopped = min(before.scheduled, sample.scheduled) > 2 and _pace(sample) < _STALLED_TOKENS_PER_S
        if _is_prefilling(sample, before) and (stopped or _fell_from(baseline, sample)):
            collapsed.append(sample)
        else:
            baseline = sample
    is_paste = len(period.server.samples) < MANY_SAMPLES
    if len(collapsed) < (_LEAST_SHARE_OF_PASTE if is_paste else _LEAST_SHARE) * len(rated):
        return None
    sample, best = typical(collapsed), max(s.output_tokens_per_s or 0 for s in rated)
    prompts = sample.prompt_tokens_per_s
    meanwhile = f"{prompts:,.0f} prompt tokens/s were computed" if prompts else "KV usage rose"
    return (
        collapsed,
        f"output fell from {best:,.1f} to {sample.output_tokens_per_s:,.1f} tokens/s while {meanwhile}",
    )


def _is_prefilling(sample: Sample, before: Sample) -> bool:
    if sample.prompt_tokens_per_s:
        return sample.prompt_tokens_per_s > _PROMPT_HEAVY_RATIO * (sample.output_tokens_per_s or 0)
    # Some servers count a prompt only when it is done, but its blocks show at once.
    return (sample.kv_usage or 0) > (before.kv_usage or 0) and _pace(sample) < _SLOW_TOKENS_PER_S


def _fell_from(baseline: Sample, sample: Sample) -> bool:
    """Output dropped although most of the requests are still there."""
    # With two, the mean rate also falls when they have only just come.
    remain = baseline.scheduled > 1 and sample.scheduled >= max(3, 0.7 * baseline.scheduled)
    return remain and (sample.output_tokens_per_s or 0) < _COLLAPSED * (baseline.output_tokens_per_s or 0)


def _pace(sample: Sample) -> float:
    return (sample.output_tokens_per_s or 0) / sample.scheduled


def _long_steps(period: Period) -> tuple[list[Sample], str] | None:
    timed = [(s, s.step_ms) for s in period.busy if s.step_ms and s.generating]
    decodes = [ms for sample, ms in timed if sample.context_requests == 0]
    least_ms = max(_LONG_STEP_MS, _LONG_STEP_RATIO * median(decodes)) if decodes else 2 * _LONG_STEP_MS
    long = [(sample, ms) for sample, ms in timed if sample.context_requests and ms >= least_ms]
    stalled_ms, total_ms = (sum(sample.generating * ms for sample, ms in group) for group in (long, timed))
    if (
        not long
        or stalled_ms < _LEAST_SHARE * total_ms
        or (len(timed) < len(period.busy) / 2 and len(long) < 2)
    ):
        return None
    usual = f", against {median(decodes):,.0f} ms for one that only decodes" if decodes else ""
    evidence = f"a step that prefills takes {median(ms for _, ms in long):,.0f} ms{usual}"
    return [sample for sample, _ in long], evidence


def _unbroken_prefills(period: Period) -> tuple[list[Sample], str] | None:
    """For a server whose running requests sit its prefill steps out."""
    runs: list[tuple[float, list[Sample]]] = []
    for sits_out, group in itertools.groupby(period.busy, _sits_out):
        run = list(group)
        # A batch that grows from nothing is a burst of arrivals, and none of it had begun to decode.
        if sits_out and len(run) > 2 and 2 * run[0].generating >= run[-1].generating:
            seconds = (run[-1].time_s or 0) - (run[0].time_s or 0)
            runs += [(seconds, run)] if seconds >= _LONG_PAUSE_S else []
    times = [sample.time_s for sample in period.busy if sample.time_s]
    if not runs or sum(seconds for seconds, _ in runs) < _LEAST_SHARE * (max(times) - min(times)):
        return None
    seconds, run = max(runs, key=lambda item: item[0])
    tokens = sum(sample.context_tokens or 0 for sample in run)
    evidence = (
        f"{len(run):,} prefill steps of {tokens:,} tokens in all ran for {seconds:,.0f} s with no "
        "decode step between"
    )
    return [sample for _, run in runs for sample in run], evidence


def _sits_out(sample: Sample) -> bool:
    return (
        sample.generating > 0
        and sample.tokens == sample.context_tokens
        and (sample.tokens or 0) >= _ADVISED_CHUNK_TOKENS / 2
    )


def ceiling(period: Period) -> Ceiling | None:
    settings, prompt = period.settings, period.settings.prompt_tokens or 0
    step_tokens = prompt if settings.chunked_prefill is False else min(prompt, settings.max_num_tokens or 0)
    if period.samples or step_tokens < _LONG_PROMPT_TOKENS * (1 if settings.chunked_prefill is False else 4):
        return None
    knob, value, fix, change = _advise(period, chunks_mix=True)
    name = "chunked_prefill" if settings.chunked_prefill is False else "max_num_tokens"
    summary = f"a step may prefill {step_tokens:,} tokens of one prompt, which stalls the running requests"
    verdict = from_setting(period, name, Cause.PREFILL_INTERFERENCE, summary, knob.name, fix, change)
    setting = (
        "chunked prefill is off"
        if settings.chunked_prefill is False
        else f"the budget is {settings.max_num_tokens:,}"
    )
    verdict.evidence, verdict.value = [setting + settings.whence(name)], value
    return Ceiling(requests=None, verdict=verdict, binds=(period.demand or 0) > 1, doubtful=True)


def advised_chunk_tokens(period: Period) -> int:
    return max(1, min(_ADVISED_CHUNK_TOKENS, (period.settings.max_num_tokens or 1 << 20) // 2))


def _advise(period: Period, *, chunks_mix: bool) -> tuple[Knob, int | None, str, Change | None]:
    """Where chunks already share steps with decoding, what is left is to make them smaller."""
    budget = period.dialect.max_num_tokens
    value = advised_chunk_tokens(period)
    if period.settings.chunked_prefill and chunks_mix:
        return budget, value, f"lower {budget.name} to {value}", budget.change(value)
    knob = period.dialect.chunking
    return knob, value if knob.name == budget.name else None, knob.advise(value), knob.change(value)
