"""From a plan's flags to cards, prices and a deployment, and what to say of them."""

import re
from collections.abc import Iterator
from dataclasses import replace

from batchscope.errors import DoesNotFit, InputError
from batchscope.perf import capacity
from batchscope.perf.cards import Card, find_cards
from batchscope.perf.demand import Demand
from batchscope.perf.deployment import Deployment, usual_kv_precision
from batchscope.perf.hints import Hints, parse_precision
from batchscope.perf.roofline import narrow_tflop_per_s
from batchscope.records.choices import Precision
from batchscope.records.planning import PlanSettings

ANY_CARD = ""
_PRICE = re.compile(r"(?:([^=]+?) ?= ?)?[$€£]?(\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})", re.ASCII)


def parse_prices(text: str | float | None) -> dict[str, float]:
    """By the name that was typed."""
    prices: dict[str, float] = {}
    for term in () if text is None else str(text).split(","):
        found = _PRICE.fullmatch(term.strip())
        name = (found and found[1]) or ANY_CARD
        # A bare number after a comma is most likely the rest of a decimal.
        if not found or not float(found[2]) or name in prices or (prices and not name):
            raise InputError(
                f"Bad --price {text!r}: give one GPU's for an hour, as in 2.5 or h100=2.5,l40s=0.9."
            )
        prices[name] = float(found[2])
    return prices


def named_cards(gpu: str | None, prices: dict[str, float]) -> list[Card]:
    """Those of --gpu, or else those that have a price."""
    priced = [name for name in prices if name != ANY_CARD]
    names = [name.strip() for name in (gpu or "").split(",") if name.strip()] or priced
    cards = list(dict.fromkeys(card for name in names for card in find_cards(name)))
    if stray := next((name for name in priced if not any(card.is_called(name) for card in cards)), None):
        raise InputError(f"--price names {stray}, which is not among the cards of --gpu.")
    if twice := next((card for card in cards if sum(map(card.is_called, priced)) > 1), None):
        raise InputError(f"--price has two for {twice.name}.")
    if priced and (bare := next((card for card in cards if price_of(card, prices) is None), None)):
        raise InputError(f"--price has none for {bare.name}, so the plans could not be ranked.")
    return cards


def price_of(card: Card, prices: dict[str, float]) -> float | None:
    return next((price for name, price in prices.items() if card.is_called(name)), prices.get(ANY_CARD))


def filled(hints: Hints, other: Hints) -> Hints:
    """A precision and a split belong to a model, so another's do not carry over."""
    if hints.shape and other.shape and hints.shape.parameters != other.shape.parameters:
        return hints
    return Hints(
        shape=hints.shape or other.shape,
        tp=hints.tp or other.tp,
        precision=hints.precision or other.precision,
    )


def deployment_of(settings: PlanSettings, hints: Hints, card: Card) -> Deployment:
    if (shape := hints.shape) is None:
        raise InputError("Give --model: a name such as Llama-3.3-70B, a hub id, a folder or a config.json.")
    precision, tp = hints.precision or shape.precision, hints.tp or 1
    kv_precision = parse_precision(settings.kv_dtype, "--kv-dtype") or usual_kv_precision(shape, precision)
    budget = settings.max_num_tokens or Deployment.max_num_tokens
    splits_experts = settings.expert_parallel or settings.dp_attention
    if kv_precision not in (Precision.BF16, Precision.FP8):
        raise InputError(f"A KV cache in {kv_precision} is not modelled: give bf16 or fp8.")
    if not (settings.dp_attention or capacity.splits(shape, tp)):
        sizes = ", ".join(map(str, capacity.tp_sizes(shape)))
        raise InputError(f"--tp {tp} does not split the heads of {shape.name}. These do: {sizes}.")
    if splits_experts and not shape.experts:
        raise InputError(f"--expert-parallel and --dp-attention need experts, and {shape.name} has none.")
    if bool(settings.draft_tokens) != (settings.acceptance is not None):
        raise InputError("Give --draft-tokens and --acceptance together.")
    if (settings.max_batch_size or 0) > budget:
        raise InputError("--max-num-tokens must be at least --max-batch-size.")
    return Deployment(
        shape=shape,
        card=card,
        precision=precision,
        kv_precision=kv_precision,
        tp=tp,
        expert_parallel=splits_experts,
        dp_attention=settings.dp_attention,
        replicas=settings.replicas or 1,
        max_batch_size=settings.max_batch_size or min(budget, Deployment.max_batch_size),
        max_num_tokens=budget,
        draft_tokens=settings.draft_tokens,
        acceptance=settings.acceptance or 0,
    )


def describe(deployment: Deployment) -> str:
    return f"{deployment.shape.name} in {deployment.precision} on {deployment.tp} x {deployment.card.name}"


def check_fits(deployment: Deployment, demand: Demand) -> None:
    if not capacity.fits(deployment, demand):
        ways = "; ".join(capacity.what_would_fit(deployment, demand))
        advice = (
            f"It fits with any of: {ways}" if ways else "It needs several machines, which are not modelled"
        )
        reason = capacity.why_it_does_not_fit(deployment, demand)
        raise DoesNotFit(f"{describe(deployment)} does not fit: {reason}. {advice}.")


def caveats(deployment: Deployment, cards: list[Card], demand: Demand) -> Iterator[str]:
    shape, precision = deployment.shape, deployment.precision
    if demand.longest_tokens > shape.max_seq_len:
        yield f"some requests pass the model's {shape.max_seq_len:,} tokens, and a server refuses those"
    if shape.has_encoder:
        yield "this is for text: the model's encoder of images or sound, and its weights, are not counted"
    widened = [card.name for card in cards if not narrow_tflop_per_s(replace(deployment, card=card))]
    if precision is not Precision.BF16 and widened:
        yield f"on {', '.join(widened)}, {precision} saves bytes, and the arithmetic stays in 16 bits"
    if deployment.draft_tokens:
        yield "add your draft model's flags to the command; its weights are not counted"
    unchecked = {
        "int4 weights": precision is Precision.INT4,
        "speculation": deployment.draft_tokens,
        "recurrent layers": any(group.state_values for group in shape.attention),
    }
    yield from (
        f"the cost of {name} has not been checked against measurements"
        for name, has in unchecked.items()
        if has
    )
