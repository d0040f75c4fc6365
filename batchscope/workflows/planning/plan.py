"""Predict a deployment's curve, or search for the cheapest one that serves a rate within an SLO."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from batchscope.analysis.planning import page
from batchscope.analysis.planning.sizing import Planner
from batchscope.analysis.report.blocks import Block, Page, Pictures
from batchscope.errors import InputError
from batchscope.perf import capacity
from batchscope.perf.cards import Card, shipped_cards
from batchscope.perf.demand import Demand
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import PerfModel
from batchscope.perf.hints import Hints
from batchscope.records.choices import ReportFormat
from batchscope.records.planning import Plan, PlanResult, PlanSettings, Rejected
from batchscope.records.settings import LoadSettings
from batchscope.workflows.destination import Destination
from batchscope.workflows.planning import choices
from batchscope.workflows.planning.evidence import Measured
from batchscope.workflows.planning.load import demand_of, describe_load
from batchscope.workflows.scenario import Flags, settle, with_flags

FORMATS = (ReportFormat.HTML, ReportFormat.MARKDOWN)
_USUAL_CLIENTS = (1, 4, 16, 64, 256)
_MOST_LEVELS = 200
_DEARER = 1.5  # a card's other plans are listed up to so many times the GPUs of its best


def settle_plan(scenario: Path | None, flags: Flags, load_flags: Flags) -> tuple[PlanSettings, LoadSettings]:
    if "measured" not in flags and any(name.startswith("measured_") for name in flags):
        raise InputError("The --measured-... flags describe what --measured names. Give that too.")
    if {"rate", "concurrency"} <= load_flags.keys():
        raise InputError("Give only one of --concurrency and --rate.")
    return with_flags(PlanSettings(), flags), settle(scenario, load_flags, {}).load


def plan(settings: PlanSettings, load: LoadSettings) -> PlanResult:
    notes: list[str] = []
    prices = choices.parse_prices(settings.price)
    cards = choices.named_cards(settings.gpu, prices)
    asked = Hints.parse(settings.model, None, settings.tp, settings.quant)
    measured = Measured.read(settings) if settings.measured else None
    load = measured.with_lengths(load) if measured else load
    demand = demand_of(load, settings.prefix_hit_rate, notes)
    is_search = bool(load.rate and load.slo and not settings.replicas)
    fit = measured.fit(asked, cards, demand) if measured else None
    cards = cards or (shipped_cards() if is_search else [fit.deployment.card] if fit else [])
    if not cards:
        raise InputError(
            f"Give --gpu: {', '.join(card.name for card in shipped_cards())}, or a .yaml file of cards."
        )
    base = choices.deployment_of(settings, choices.filled(asked, fit.hints) if fit else asked, cards[0])
    if fit and not settings.kv_dtype and base.precision is fit.deployment.precision:
        base = replace(base, kv_precision=fit.deployment.kv_precision)
    if fit and fit.limit:
        notes.append(
            f"on the measured server, {fit.limit}. The plan takes only that server's speed, not this limit: "
            "it assumes the launch command above, with all free memory for the KV pool"
        )

    def planner_of(deployment: Deployment) -> Planner:
        model = fit.model_for(deployment, notes) if fit else PerfModel()
        served = (
            capacity.with_cached_prefixes(deployment, demand) if settings.prefix_hit_rate is None else demand
        )
        return Planner(deployment, served, model, load.objective, choices.price_of(deployment.card, prices))

    result = PlanResult(
        model=base.shape.name,
        quant=base.precision,
        kv_dtype=base.kv_precision,
        load=describe_load(load, demand),
        measured=fit.report if fit else [],
    )
    if is_search:
        plans, rejected = _search(base, cards, planner_of, demand, load, settings)
        result = structs.replace(result, plans=plans, rejected=rejected)
        notes.append(f"each plan meets the SLO at {settings.headroom:.0%} more than the rate, spread evenly")
        if len(cards) > 1 and prices.keys() <= {choices.ANY_CARD}:
            notes.append("cards differ in price: give each its own, as in --price h100=2.5,l40s=0.9")
    elif len(cards) > 1:
        raise InputError("A curve is of one --gpu. To compare several, give --rate and --slo.")
    else:
        choices.check_fits(base, demand)
        result = _with_curve(result, planner_of(base), load)
    return structs.replace(result, notes=list(dict.fromkeys([*notes, *choices.caveats(base, cards, demand)])))


def write(result: PlanResult, to: Destination, inputs: Sequence[str | Path]) -> None:
    from batchscope.analysis.planning.figure import draw  # matplotlib is slow to load

    to.check(inputs)
    figures: list[Block] = [Pictures({"plan": chart})] if (chart := draw(result)) else []
    to.write_page(Page(f"Plan: {result.model}", [*page.opening(result), *figures, *page.details(result)]))


def _with_curve(result: PlanResult, planner: Planner, load: LoadSettings) -> PlanResult:
    clients = () if load.rate else load.concurrency or ((load.requests,) if load.requests else _USUAL_CLIENTS)
    if len(load.rate or clients) > _MOST_LEVELS:
        raise InputError(f"A plan takes at most {_MOST_LEVELS} levels.")
    levels = [planner.level(clients=count) for count in clients]
    levels += [planner.level(rate_per_s=rate) for rate in load.rate or ()]
    return structs.replace(result, deployment=planner.plan(), levels=levels)


def _search(
    base: Deployment,
    cards: list[Card],
    planner_of: Callable[[Deployment], Planner],
    demand: Demand,
    load: LoadSettings,
    settings: PlanSettings,
) -> tuple[list[Plan], list[Rejected]]:
    rate_per_s, *others = load.rate or ()
    if others:
        raise InputError("A search takes one --rate. For a curve of rates within an SLO, give --replicas.")
    sizes = [base.tp] if settings.tp else capacity.tp_sizes(base.shape)
    widest = [replace(base, card=card, tp=sizes[-1]) for card in cards]
    choices.check_fits(max(widest, key=lambda each: each.free_bytes), demand)
    plans, rejected = [], []
    for largest in widest:
        options = (each for tp in sizes if capacity.fits(each := replace(largest, tp=tp), demand))
        sized = [planner_of(each).sized(rate_per_s, settings.headroom) for each in options]
        if met := [each for each in sized if isinstance(each, Plan)]:
            plans += [each for each in met if each.gpus <= _DEARER * min(other.gpus for other in met)]
            continue
        misses = sized and f"even an idle server misses the bound on {sized[-1]}"
        reason = misses or capacity.why_it_does_not_fit(largest, demand)
        rejected.append(Rejected(gpu=largest.card.name, reason=f"with --tp {largest.tp}, {reason}"))
    # With no prices, the lesser card stands first among as many GPUs.
    speeds = {card.name: card.memory_tb_per_s for card in cards}
    plans.sort(key=lambda each: (each.cost_per_hour or 0, each.gpus, not each.checked, speeds[each.gpu]))
    return plans, rejected
