"""Predict a deployment's curve, or search for the cheapest one that serves a rate within an SLO."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from batchscope.analysis.gain.deployments import likely_cards, with_settings
from batchscope.analysis.planning import page
from batchscope.analysis.planning.sizing import Planner
from batchscope.analysis.report.blocks import Block, Page, Pictures
from batchscope.errors import DoesNotFit, InputError
from batchscope.perf import capacity
from batchscope.perf.cards import Card, find_cards, shipped_cards
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment, usual_kv_precision
from batchscope.perf.fit import PerfModel
from batchscope.perf.hints import Hints, parse_precision
from batchscope.perf.roofline import narrow_tflop_per_s
from batchscope.records.choices import Precision, ReportFormat
from batchscope.records.planning import Plan, PlanResult, PlanSettings, Rejected
from batchscope.records.settings import LoadSettings
from batchscope.records.slo import Slo
from batchscope.workflows.destination import Destination
from batchscope.workflows.planning.evidence import Fit, Measured
from batchscope.workflows.planning.load import demand_of
from batchscope.workflows.scenario import Flags, settle, with_flags

FORMATS = (ReportFormat.HTML, ReportFormat.MARKDOWN)
_USUAL_CLIENTS = (1, 4, 16, 64, 256)
_MOST_LEVELS = 200
_MOST_CHOICES_A_CARD = 2


def settle_plan(scenario: Path | None, flags: Flags, load_flags: Flags) -> tuple[PlanSettings, LoadSettings]:
    return with_flags(PlanSettings(), flags), settle(scenario, load_flags, {}).load


def plan(settings: PlanSettings, load: LoadSettings) -> PlanResult:
    notes: list[str] = []
    measured = Measured.read(settings.measured) if settings.measured else None
    if measured and (known := measured.lengths) and not load.dataset:
        shared = measured.load.prefix_tokens if measured.load and not load.isl else 0
        isl, osl = load.isl or round(known.prompt), load.osl or round(known.output)
        load = structs.replace(load, isl=isl, osl=osl, prefix_tokens=load.prefix_tokens or shared)
    demand = demand_of(load, settings.prefix_hit_rate, notes)
    is_search = bool(load.rate and load.slo and not settings.replicas)
    ran = _measured_hints(settings, measured)
    asked = Hints.parse(settings.model, None, settings.tp, settings.quant)
    prices, cards = _prices(settings.price), _cards(settings, ran, is_search)
    base = _deployment(settings, _filled(asked, ran, is_search), cards[0])
    fit = None
    if measured:
        if not (ran.card or len(cards) == 1):
            raise InputError("Say which card was measured, with --measured-gpu.")
        hints = _filled(ran, asked, is_search=False)
        deployment = _deployment(structs.replace(settings, replicas=None), hints, ran.card or cards[0])
        _check_fits(deployment, Demand(prompt=Tokens.fixed(1), output=Tokens.fixed(1)), " as it was measured")
        fit = measured.fit(deployment, demand, settings)
    planners = _Planners(demand, load.objective, fit, prices, notes)
    result = PlanResult(
        model=base.shape.name,
        quant=base.precision,
        kv_dtype=base.kv_precision,
        load=_describe(load, demand),
        measured=fit.report if fit else [],
    )
    if is_search:
        result = _search(result, base, cards, planners, load, settings)
    else:
        result = _curve(result, base, cards, planners, load)
    return structs.replace(result, notes=list(dict.fromkeys([*notes, *_caveats(base, cards, demand)])))


def write(result: PlanResult, to: Destination, inputs: list[str | Path]) -> None:
    from batchscope.analysis.planning.figure import draw  # matplotlib is slow to load

    to.check(inputs)
    figures: list[Block] = [Pictures({"plan": chart})] if (chart := draw(result)) else []
    to.write_page(Page(f"Plan: {result.model}", [*page.opening(result), *figures, *page.details(result)]))


@dataclass(frozen=True)
class _Planners:
    demand: Demand
    slo: Slo | None
    fit: Fit | None
    prices: dict[str, float]  # by the name that was typed; "" is for any card
    notes: list[str]

    def of(self, deployment: Deployment) -> Planner:
        named = (price for name, price in self.prices.items() if deployment.card.is_called(name))
        model, fit = PerfModel(), self.fit
        if fit and _hardware(fit.deployment) == _hardware(deployment):
            model, deployment = (
                fit.model,
                replace(deployment, kv_tokens=fit.kv_tokens or deployment.kv_tokens),
            )
            if fit.kv_tokens:
                self.notes.append(
                    f"measured clients queued, which is taken for a KV pool of {fit.kv_tokens:,.0f} tokens. If another "
                    "limit held them, give it as --max-batch-size, or the launch command as another --measured"
                )
        elif fit:
            model = fit.model.carried()
            self.notes.append(
                "for another card, model, --tp or --quant than was measured, only a part of the fit is kept"
            )
        return Planner(deployment, self.demand, model, self.slo, next(named, self.prices.get("")))


def _hardware(deployment: Deployment) -> object:
    shape = deployment.shape
    return (
        shape.attention,
        shape.mlp_weights,
        shape.experts,
        deployment.card,
        deployment.tp,
        deployment.precision,
    )


def _curve(
    result: PlanResult, base: Deployment, cards: list[Card], planners: _Planners, load: LoadSettings
) -> PlanResult:
    if len(cards) > 1:
        raise InputError("A curve is of one --gpu. To compare several, give --rate and --slo.")
    _check_fits(base, planners.demand)
    clients = () if load.rate else load.concurrency or ((load.requests,) if load.requests else _USUAL_CLIENTS)
    if len(load.rate or clients) > _MOST_LEVELS:
        raise InputError(f"A plan takes at most {_MOST_LEVELS} levels.")
    planner = planners.of(base)
    levels = [planner.level(clients=count) for count in clients]
    levels += [planner.level(rate_per_s=rate) for rate in load.rate or ()]
    return structs.replace(result, deployment=planner.plan(), levels=levels)


def _search(
    result: PlanResult,
    base: Deployment,
    cards: list[Card],
    planners: _Planners,
    load: LoadSettings,
    settings: PlanSettings,
) -> PlanResult:
    rate_per_s, *others = load.rate or ()
    if others:
        raise InputError(
            "A search takes one --rate. For a curve of rates within an SLO, give --replicas too."
        )
    demand, sizes = planners.demand, [base.tp] if settings.tp else capacity.tp_sizes(base.shape)
    largest = [replace(base, card=card, tp=sizes[-1]) for card in cards]
    if not any(capacity.fits(each, demand) for each in largest):
        _check_fits(max(largest, key=lambda each: each.free_bytes), demand)
    plans: list[Plan] = []
    rejected = []
    for widest in largest:
        options = (each for tp in sizes if capacity.fits(each := replace(widest, tp=tp), demand))
        sized = [planners.of(each).sized(rate_per_s, settings.headroom) for each in options]
        met = sorted((each for each in sized if isinstance(each, Plan)), key=lambda each: each.gpus)
        plans += met if len(cards) == 1 else met[:_MOST_CHOICES_A_CARD]
        if not met:
            reason = (
                f"even an idle server misses the bound on {sized[-1]}"
                if sized
                else capacity.why_it_does_not_fit(widest, demand)
            )
            rejected.append(Rejected(gpu=widest.card.name, reason=f"with --tp {widest.tp}, {reason}"))
    bandwidths = {card.name: card.memory_tb_per_s for card in cards}
    plans.sort(
        key=lambda each: (each.cost_per_hour or math.inf, each.gpus, not each.checked, bandwidths[each.gpu])
    )
    planners.notes.append(
        f"each plan meets the SLO at {settings.headroom:.0%} more than the rate, spread evenly over its replicas"
    )
    if len(cards) > 1 and planners.prices.keys() <= {""}:
        planners.notes.append("cards differ in price: give each its own, as in --price h100=2.5,l40s=0.9")
    return structs.replace(result, plans=plans, rejected=rejected)


def _measured_hints(settings: PlanSettings, measured: Measured | None) -> Hints:
    flags = settings.measured_model, settings.measured_gpu, settings.measured_tp, settings.measured_quant
    if measured is None:
        if any((*flags, settings.measured_isl, settings.measured_osl)):
            raise InputError("The --measured-... flags describe what --measured names. Give that too.")
        return Hints()
    hints = Hints.parse(*flags).or_model(measured.load and measured.load.model)
    if period := measured.period:
        hints = with_settings(hints, period.settings)
        cards = likely_cards(hints, period)
        typed = [card for card in cards if card.is_called(settings.gpu or "")]
        hints = replace(
            hints, card=next(iter(typed or cards), None), tp=hints.tp or (period.settings.launched and 1)
        )
    return hints


def _filled(hints: Hints, other: Hints, is_search: bool) -> Hints:
    """A precision and a split belong to a model, so another's do not carry over."""
    is_same = not (hints.shape and other.shape) or hints.shape.parameters == other.shape.parameters
    return Hints(
        shape=hints.shape or other.shape,
        tp=hints.tp or (other.tp if is_same and not is_search else None),
        precision=hints.precision or (other.precision if is_same else None),
    )


def _cards(settings: PlanSettings, ran: Hints, is_search: bool) -> list[Card]:
    priced = [name for name in _prices(settings.price) if name]
    if names := [name.strip() for name in (settings.gpu or "").split(",") if name.strip()] or priced:
        cards = list(dict.fromkeys(card for name in names for card in find_cards(name)))
    elif ran.card or is_search:
        cards = [ran.card] if ran.card and not is_search else shipped_cards()
    else:
        raise InputError(
            f"Give --gpu: {', '.join(card.name for card in shipped_cards())}, or a .yaml file of cards."
        )
    if stray := next((name for name in priced if not any(card.is_called(name) for card in cards)), None):
        raise InputError(f"--price names {stray}, which is not among the cards of --gpu.")
    return cards


def _prices(text: str | float | None) -> dict[str, float]:
    prices = {}
    for term in str(text).split(",") if text is not None else ():
        found = re.fullmatch(
            r"\s*(?:([^=]+?)\s*=)?\s*[$€£]?(\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})\s*", term, re.ASCII
        )
        if not found or not float(found[2]) or (found[1] or "") in prices or (prices and not found[1]):
            raise InputError(
                f"Bad --price {text!r}: give one GPU's for an hour, as in 2.5 or h100=2.5,l40s=0.9."
            )
        prices[found[1] or ""] = float(found[2])
    return prices


def _deployment(settings: PlanSettings, hints: Hints, card: Card) -> Deployment:
    if (shape := hints.shape) is None:
        raise InputError("Give --model: a name such as Llama-3.3-70B, a hub id, a folder or a config.json.")
    precision, tp = hints.precision or shape.precision, hints.tp or 1
    kv_precision = parse_precision(settings.kv_dtype, "--kv-dtype") or usual_kv_precision(precision)
    budget = settings.max_num_tokens or Deployment.max_num_tokens
    for is_wrong, message in (
        (
            kv_precision not in (Precision.BF16, Precision.FP8),
            f"A KV cache in {kv_precision} is not modelled: give bf16 or fp8.",
        ),
        (
            not (settings.dp_attention or capacity.splits(shape, tp)),
            f"--tp {tp} does not split the heads of {shape.name}. These do: {str(capacity.tp_sizes(shape))[1:-1]}.",
        ),
        (
            (settings.expert_parallel or settings.dp_attention) and not shape.experts,
            f"--expert-parallel and --dp-attention need experts, and {shape.name} has none.",
        ),
        (
            bool(settings.draft_tokens) != (settings.acceptance is not None),
            "Give --draft-tokens and --acceptance together.",
        ),
        ((settings.max_batch_size or 0) > budget, "--max-num-tokens must be at least --max-batch-size."),
    ):
        if is_wrong:
            raise InputError(message)
    return Deployment(
        shape=shape,
        card=card,
        precision=precision,
        kv_precision=kv_precision,
        tp=tp,
        expert_parallel=settings.expert_parallel or settings.dp_attention,
        dp_attention=settings.dp_attention,
        replicas=settings.replicas or 1,
        max_batch_size=settings.max_batch_size or min(budget, Deployment.max_batch_size),
        max_num_tokens=budget,
        draft_tokens=settings.draft_tokens,
        acceptance=settings.acceptance or 0,
    )


def _check_fits(deployment: Deployment, demand: Demand, when: str = "") -> None:
    if capacity.fits(deployment, demand):
        return
    ways = "; ".join(capacity.what_would_fit(deployment, demand))
    raise DoesNotFit(
        f"{deployment.shape.name} in {deployment.precision} does not fit {deployment.tp} x {deployment.card.name}{when}: "
        f"{capacity.why_it_does_not_fit(deployment, demand)}. "
        + (
            f"It fits with any of: {ways}."
            if ways
            else "It needs several machines, whose links are not modelled."
        )
    )


def _describe(load: LoadSettings, demand: Demand) -> str:
    lengths = f"{demand.prompt.mean:,.0f} tokens in and {demand.output.mean:,.0f} out"
    rate = f"{load.rate[0]:,.8g} requests/s" if load.rate and len(load.rate) == 1 else "requests"
    cached = f", {demand.hit_rate:.0%} of the input cached" * bool(demand.hit_rate)
    return f"{rate} of {lengths}{cached}" + f", within {load.slo}" * bool(load.slo)


def _caveats(base: Deployment, cards: list[Card], demand: Demand) -> Iterator[str]:
    shape, precision = base.shape, base.precision
    if demand.longest_tokens > shape.max_seq_len:
        yield f"requests reach {demand.longest_tokens:,.0f} tokens, and a server refuses those beyond the model's {shape.max_seq_len:,}"
    if shape.has_encoder:
        yield "this is for text: the model's encoder of images or sound, and its weights, are not counted"
    widened = [card.name for card in cards if not narrow_tflop_per_s(replace(base, card=card))]
    if precision is not Precision.BF16 and widened:
        yield f"on {', '.join(widened)}, {precision} saves memory and its reading, and the arithmetic stays in 16 bits"
    if (
        precision is Precision.INT4
        or base.draft_tokens
        or any(group.state_values for group in shape.attention)
    ):
        yield "int4, speculation and recurrent layers have not been checked against measurements"
    if base.draft_tokens:
        yield "add your draft model's flags to the command; its weights are not counted"
