"""A server as the performance model sees it: as it runs, and after a fix."""

import itertools
import math
from dataclasses import replace
from statistics import median

from batchscope.analysis.causes.kv_pool import pool_of
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.rates import Rates
from batchscope.analysis.evidence.window import Window
from batchscope.perf import capacity
from batchscope.perf.cards import Card, find_card, shipped_card, shipped_cards
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import GIB, Deployment
from batchscope.perf.hints import Hints
from batchscope.perf.models import find_shape, shipped_shape
from batchscope.perf.predict import step_of
from batchscope.perf.prior import PRIOR
from batchscope.perf.step_time import StepTime
from batchscope.records.choices import Precision
from batchscope.records.server_settings import ServerSettings

# They stand for a model and a card that the evidence does not name.
_DENSE, _EXPERTS, _GPU, _ON_A_CPU = "llama-3.1-8b", "qwen3-30b-a3b", "h100", "llama-3.2-1b"
CPU = Card(name="cpu", memory_gib=1000, memory_tb_per_s=0.05, bf16_tflop_per_s=0.3)
_USUAL_CONTEXT_TOKENS = 2048
_LEAST_SIZING_USAGE = 0.02  # logs round it


def with_settings(hints: Hints, settings: ServerSettings) -> Hints:
    """What the user says comes first."""
    return Hints(
        shape=hints.shape or shipped_shape(settings.model or ""),
        card=hints.card or shipped_card(settings.card or ""),
        tp=hints.tp or settings.tp,
        precision=hints.precision or settings.precision,
    )


def likely_cards(hints: Hints, window: Window | None) -> list[Card]:
    """A log may give the card's memory, which few cards share."""
    gib = window and window.settings.device_gib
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


def may_be_on_cpu(window: Window) -> bool:
    return window.server.runs_on_cpus and not (
        window.replica.log.simulated or (window.level and window.level.simulated)
    )


def candidates(hints: Hints, window: Window) -> list[Deployment]:
    """What the server may be, the most usual first."""
    cards = likely_cards(hints, window)
    shapes = [hints.shape] if hints.shape else [find_shape(_DENSE), find_shape(_EXPERTS)]
    pairs = list(itertools.product(shapes, cards or [find_card(_GPU)]))
    if not cards and may_be_on_cpu(window):
        pairs.append((hints.shape or find_shape(_ON_A_CPU), CPU))
    found = []
    for shape, card in pairs:
        deployment = Deployment(shape=shape, card=card)
        if hints.shape:
            deployment = replace(deployment, precision=hints.precision or shape.precision, tp=hints.tp or 1)
        if not (hints.shape and cards and deployment.free_bytes > 0):  # so memory does not give the pool
            deployment = replace(deployment, kv_tokens=math.inf)
        found.append(with_limits(deployment, window))
    return found


def with_limits(deployment: Deployment, window: Window) -> Deployment:
    settings = window.settings
    graphs = settings.max_graph_batch_size or deployment.max_graph_tokens
    idle = [
        (s.step_ms or 0, s.device_ms or 0)
        for s in window.samples
        if steps.device_idles(s) and not s.context_requests
    ]
    has_graphs, overlap = settings.cuda_graphs is not False, settings.overlap is not False
    is_host_bound = has_graphs and 2 * len(idle) > sum(not s.context_requests for s in window.samples)
    length = steps.accepted_length(window)
    drafts = (settings.draft_tokens or max(1, math.ceil(length - 1))) if length else 0
    usual_ms = PRIOR.host_step_ms * (1 if overlap else PRIOR.exposed_share)
    return replace(
        deployment,
        kv_precision=settings.kv_precision or Precision.BF16,
        max_batch_size=settings.max_batch_size or math.inf,
        max_num_tokens=settings.max_num_tokens or max(deployment.max_num_tokens, window.replica.most_tokens),
        kv_fraction=settings.kv_fraction or deployment.kv_fraction,
        kv_tokens=window.replica.pool_tokens or deployment.kv_tokens,
        reserves=window.replica.reserves,
        chunked_prefill=settings.chunked_prefill is not False,
        mixed_steps=window.server.mixes_steps,
        max_graph_tokens=math.inf if deployment.card is CPU else has_graphs * graphs,
        overlap=overlap,
        draft_tokens=drafts,
        acceptance=_acceptance(length, drafts) if length else 0,
        host_ms=max(0, median(ms - device_ms * (not overlap) for ms, device_ms in idle) - usual_ms)
        if is_host_bound
        else 0,
    )


def _acceptance(length: float, drafts: int) -> float:
    """Of each draft token, so that a step yields that many."""
    shares = [percent / 100 for percent in range(101)]
    return min(shares, key=lambda share: abs(sum(share**n for n in range(1 + min(drafts, 64))) - length))


def named(window: Window) -> list[Deployment]:
    """What the server may be, if its model is known and its card nearly so, and they agree."""
    hints = fitting(with_settings(window.context.hints, window.settings))
    return candidates(hints, window) if hints and hints.shape and likely_cards(hints, window) else []


def usual_step_ms(window: Window) -> float | None:
    """What a decode step of this batch takes, with nothing at fault."""
    if not (window.samples and (possible := named(window))):
        return None
    level = window.level
    deployment = replace(min(possible, key=lambda each: each.card.memory_tb_per_s), host_ms=0)
    context = (level and level.mean_input_tokens) or Rates(window).context_tokens or _USUAL_CONTEXT_TOKENS
    demand = Demand(prompt=Tokens.fixed(context), output=Tokens.fixed(1))
    return StepTime(deployment, PRIOR).ms(step_of(deployment, demand, window.typical.scheduled, 0))


def with_seen_pool(deployment: Deployment, window: Window, demand: Demand) -> Deployment:
    """The share that a request takes says more than a size in tokens: it needs no lengths."""
    pool = pool_of(window)
    peak = pool.peak
    if (
        not peak
        or pool.usage + (peak.kv_reserved or 0) < _LEAST_SIZING_USAGE
        or (window.level and pool.tokens and not peak.kv_reserved)
    ):
        return deployment
    own_tokens = deployment.cache_bytes(demand.context_tokens) / deployment.token_bytes - demand.shared_tokens
    kv_tokens = max(pool.most_requests(peak), peak.scheduled + 0.5) * own_tokens + demand.shared_tokens
    return replace(deployment, kv_tokens=kv_tokens, reserves=deployment.reserves and peak.kv_reserved is None)
