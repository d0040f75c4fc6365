"""A server as the performance model sees it: as it runs, and after a fix."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from batchscope.analysis import ceilings, changes
from batchscope.analysis.gain.logged import Logged
from batchscope.analysis.period import Period
from batchscope.analysis.readers.options import Options, normal_name
from batchscope.analysis.rules import host
from batchscope.analysis.rules.base import Verdict
from batchscope.perf import capacity
from batchscope.perf.cards import Card, find_card, shipped_cards
from batchscope.perf.demand import Demand
from batchscope.perf.deployment import GIB, Deployment
from batchscope.perf.hints import Hints
from batchscope.perf.models import find_shape, shipped_shape
from batchscope.perf.prior import PRIOR
from batchscope.records.choices import Precision
from batchscope.records.finding import Cause
from batchscope.records.server_settings import ServerSettings

# They stand for a model and a card that the evidence does not name.
_DENSE, _EXPERTS, _GPU, _ON_A_CPU = "llama-3.1-8b", "qwen3-30b-a3b", "h100", "llama-3.2-1b"
CPU = Card(name="cpu", memory_gib=1000, memory_tb_per_s=0.05, bf16_tflop_per_s=0.3)
_LEAST_SIZING_USAGE = 0.02  # logs round it


def with_settings(hints: Hints, settings: ServerSettings) -> Hints:
    """What the user says comes first."""
    return Hints(
        shape=hints.shape or shipped_shape(settings.model or ""),
        card=hints.card,
        tp=hints.tp or settings.tp,
        precision=hints.precision or settings.precision,
    )


def likely_cards(hints: Hints, period: Period | None) -> list[Card]:
    """A log may give the card's memory, which few cards share."""
    gib = period and period.settings.device_gib
    alike = [card for card in shipped_cards() if gib and -0.5 < card.memory_gib - gib < 1.5]
    return [hints.card] if hints.card else alike


def fitting(hints: Hints) -> Hints | None:
    """With the least --tp that holds the weights, where none is known. None if they contradict each other."""
    if not (hints.shape and hints.card):
        return hints
    one = Deployment(shape=hints.shape, card=hints.card, precision=hints.precision or hints.shape.precision)
    sizes = [hints.tp] if hints.tp else capacity.tp_sizes(hints.shape)
    holds = (tp for tp in sizes if replace(one, tp=tp).weights_bytes < hints.card.memory_gib * GIB)
    return next((replace(hints, tp=tp) for tp in holds), None)


def may_be_on_cpu(period: Period | None) -> bool:
    return period is None or (period.dialect.runs_on_cpus and not period.server.log.simulated)


def candidates(hints: Hints, period: Period | None) -> list[Deployment]:
    """What the server may be, the most usual first."""
    cards = likely_cards(hints, period)
    shapes = [hints.shape] if hints.shape else [find_shape(_DENSE), find_shape(_EXPERTS)]
    pairs = list(itertools.product(shapes, cards or [find_card(_GPU)]))
    if not cards and may_be_on_cpu(period):
        pairs.append((hints.shape or find_shape(_ON_A_CPU), CPU))
    found = []
    for shape, card in pairs:
        deployment = Deployment(shape=shape, card=card)
        if hints.shape:
            deployment = replace(deployment, precision=hints.precision or shape.precision, tp=hints.tp or 1)
        if not (hints.shape and cards and deployment.free_bytes > 0):  # so memory does not give the pool
            deployment = replace(deployment, kv_tokens=math.inf)
        found.append(with_limits(deployment, period) if period else deployment)
    return found


def with_limits(deployment: Deployment, period: Period) -> Deployment:
    settings = period.settings
    graphs = settings.max_graph_batch_size or deployment.max_graph_tokens
    idle = [
        (s.step_ms or 0, s.device_ms or 0)
        for s in period.samples
        if host.device_idles(s) and not s.context_requests
    ]
    has_graphs, overlap = settings.cuda_graphs is not False, settings.overlap is not False
    is_host_bound = has_graphs and 2 * len(idle) > sum(not s.context_requests for s in period.samples)
    usual_ms = PRIOR.host_step_ms * (1 if overlap else PRIOR.exposed_share)
    return replace(
        deployment,
        kv_precision=settings.kv_precision or Precision.BF16,
        max_batch_size=settings.max_batch_size or math.inf,
        max_num_tokens=settings.max_num_tokens or max(deployment.max_num_tokens, period.server.most_tokens),
        kv_fraction=settings.kv_fraction or deployment.kv_fraction,
        kv_tokens=period.pool.tokens or deployment.kv_tokens,
        reserves=period.server.reserves,
        chunked_prefill=settings.chunked_prefill is not False,
        mixed_steps=period.dialect.mixes_steps,
        max_graph_tokens=math.inf if deployment.card is CPU else has_graphs * graphs,
        overlap=overlap,
        host_ms=max(0, median(ms - device_ms * (not overlap) for ms, device_ms in idle) - usual_ms)
        if is_host_bound
        else 0,
    )


def with_seen_pool(deployment: Deployment, period: Period, demand: Demand) -> Deployment:
    """The share that a request takes says more than a size in tokens: it needs no lengths."""
    peak = period.pool.peak
    if (
        not peak
        or period.pool.peak_usage + (peak.kv_reserved or 0) < _LEAST_SIZING_USAGE
        or (period.level and period.pool.tokens and not peak.kv_reserved)
    ):
        return deployment
    own_tokens = deployment.cache_bytes(demand.context_tokens) / deployment.token_bytes - demand.shared_tokens
    kv_tokens = max(period.pool.capacity(peak), peak.scheduled + 0.5) * own_tokens + demand.shared_tokens
    return replace(deployment, kv_tokens=kv_tokens, reserves=deployment.reserves and peak.kv_reserved is None)


def fixed(before: Deployment, period: Period | None, verdict: Verdict) -> Deployment:
    cause, value = verdict.cause, verdict.value
    if before.max_graph_tokens >= min(before.max_batch_size, before.max_num_tokens):
        # Servers capture graphs up to their limits, and so more of them when one is raised.
        before = replace(before, max_graph_tokens=max(before.max_graph_tokens, Deployment.max_graph_tokens))
    if cause is Cause.BATCH_SIZE_CAP:
        budget = _set_by(verdict, period).get("max_num_tokens")  # a server may need it raised too
        before = replace(before, max_num_tokens=budget) if isinstance(budget, int) else before
        ranks = period.dialect.max_batch_size.ranks if period else 1
        return replace(before, max_batch_size=value / ranks if value else math.inf)
    if cause is Cause.TOKEN_BUDGET_CAP:
        return replace(before, max_num_tokens=value or 4 * before.max_num_tokens)
    if cause is Cause.PREFILL_INTERFERENCE:
        budget = value or before.max_num_tokens
        return replace(before, max_num_tokens=budget, chunked_prefill=True, mixed_steps=True)
    if period is None:
        return before
    if cause is Cause.HOST_BOUND:
        if period.dialect.overlap_on and verdict.knob == period.dialect.overlap_on.name:
            return replace(before, overlap=True)
        return replace(
            before,
            max_graph_tokens=value or max(before.max_graph_tokens, Deployment.max_graph_tokens),
            host_ms=0,
        )
    if cause is Cause.KV_OVER_RESERVED:
        return replace(before, kv_tokens=period.pool.tokens or math.inf, reserves=True)
    return _with_larger_pool(before, period, verdict) if cause in ceilings.OF_THE_POOL else before


def other_limits(after: Deployment, period: Period, verdicts: Sequence[Verdict]) -> list[tuple[int, str]]:
    """The limits on the batch that the model does not know, and that these fixes leave."""
    lifted = {verdict.cause for verdict in verdicts}
    limits = [
        (
            ceiling.requests,
            f"{ceiling.verdict.knob or 'the front end'} stays, and lets {ceiling.requests:,} run",
        )
        for ceiling in ceilings.others(period, verdicts[-1])
        if ceiling.requests and ceiling.verdict.cause is Cause.FRONTEND_SERIALIZED not in lifted
    ]
    if period.dialect.chunks_by_block:
        tokens = math.ceil(Logged(period).prompt_tokens or period.server.longest_prompt_tokens)
        tokens = min(tokens, period.settings.tokens_per_block or 1) if after.chunked_prefill else tokens
        reason = f"a prompt needs {tokens:,} of the budget's tokens to enter beside the decodes"
        limits.append((max(0, after.max_num_tokens - tokens) + 1, reason))
    return limits


def _set_by(verdict: Verdict, period: Period | None) -> dict[str, object]:
    """The settings that its change gives a value."""
    if not (period and verdict.change):
        return {}
    server = period.server.log.server
    values = changes.completed(verdict.change, server, period.settings).set
    given = {normal_name(name): value or "" for name, value in values.items()}
    return {setting: value for _, setting, value in Options(server).read(given)}


def _with_larger_pool(before: Deployment, period: Period, verdict: Verdict) -> Deployment:
    settings, new, now = period.settings, _set_by(verdict, period), before.kv_tokens or math.inf
    if isinstance(fraction := new.get("kv_fraction"), float):
        added_bytes = (fraction - before.kv_fraction) * before.card.memory_gib * GIB
        kv_tokens = before.kv_tokens and now + max(0, added_bytes) / before.token_bytes
        return replace(before, kv_fraction=fraction, kv_tokens=kv_tokens)
    if isinstance(cap := new.get("kv_token_cap"), int) and period.pool.tokens:
        return replace(before, kv_tokens=now * cap / period.pool.tokens)
    if settings.kv_blocks and settings.kv_blocks_uncapped:
        return replace(before, kv_tokens=now * settings.kv_blocks_uncapped / settings.kv_blocks)
    return replace(before, kv_tokens=max(2 * now, before.free_bytes / before.token_bytes))
