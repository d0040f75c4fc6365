"""A plan as blocks, for the terminal and for a report."""

from batchscope.analysis.report.blocks import Block, Card, Code, Entries, Fields, Paragraph, Table, entries
from batchscope.analysis.stats.amounts import amount
from batchscope.analysis.stats.curve import Load
from batchscope.records.finding import Cause
from batchscope.records.planning import Plan, PlannedLevel, PlanResult

_LIMITS = {
    Cause.KV_POOL_EXHAUSTED: "KV pool",
    Cause.BATCH_SIZE_CAP: "batch limit",
    Cause.TOKEN_BUDGET_CAP: "token budget",
    Cause.COMPUTE_SATURATED: "device",
}
_SERVERS = {"vllm": "vLLM", "sglang": "SGLang"}


def title(result: PlanResult) -> str:
    return (
        f"{result.model} in {result.quant}, with a key-value (KV) cache in {result.kv_dtype}: {result.load}"
    )


def opening(result: PlanResult) -> list[Block]:
    blocks: list[Block] = [Paragraph(f"{title(result)}. Every figure is estimated.")]
    if plan := result.deployment:
        memory = (
            f"{plan.weights_gib:,.1f} GiB of weights on each GPU; a pool for {plan.kv_requests:,} requests"
            + " in each replica" * (plan.replicas > 1)
        )
        fields = entries(("Memory", [memory]), ("Card", [_describe_card(plan)]))
        return [
            *blocks,
            Card(describe(plan), _most(result.levels), fields, is_well=True),
            _levels(result.levels),
        ]
    if not result.plans:
        return [*blocks, Card("None of these meets the SLO", [])]
    best = result.plans[0]
    assert best.level
    lead = "Cheapest" if best.cost_per_hour else "Fewest GPUs"
    return [
        *blocks,
        Card(f"{lead}: {describe(best)}", _gives(best.level), _grounds(best), is_well=True),
        _plans(result.plans),
    ]


def details(result: PlanResult) -> list[Block]:
    plan = result.deployment or next(iter(result.plans), None)
    commands = plan.launch.items() if plan else ()
    rejected = [f"{each.gpu}: {each.reason}" for each in result.rejected]
    fields = entries(("Left out", rejected), ("Fitted to", result.measured), ("Notes", result.notes))
    return [
        *(Code(f"Each replica, with {_SERVERS[name]}", [line]) for name, line in commands),
        Fields(fields),
    ]


def describe(plan: Plan) -> str:
    replicas = f"{plan.replicas:,} replica{'s' * (plan.replicas > 1)}"
    return f"{plan.gpus:,} x {plan.gpu}" + f", as {replicas} of --tp {plan.tp}" * (plan.gpus > 1)


def _describe_card(plan: Plan) -> str:
    if plan.checked:
        return f"{plan.gpu} has been checked against measurements"
    return f"{plan.gpu} has not been checked against measurements, so its figures rest on its datasheet"


def _most(levels: list[PlannedLevel]) -> Entries:
    """At the highest load that it keeps up with."""
    served = [level for level in levels if not level.overloaded]
    if not served:
        return [("What it will give", ["too little: it is overloaded at each of these rates"])]
    return _gives(max(served, key=lambda level: level.rate or level.concurrency or 0))


def _gives(level: PlannedLevel) -> Entries:
    load = Load("req/s", level.rate) if level.rate else Load("clients", level.concurrency or 0)
    waits = {"ttft_ms": "to the first token", "itl_ms": "between tokens"}
    means = " and ".join(f"{_ranged(level, x)} ms {words}" for x, words in waits.items() if level.mean_of(x))
    rate = f"{amount(level.output_tokens_per_s)} tokens/s at {load}"
    return [("What it will give", [rate + f", with a mean of {means}" * bool(means)])]


def _grounds(plan: Plan) -> Entries:
    assert plan.limit
    cost = f"{plan.cost_per_hour or 0:,.2f} an hour; {_cost(plan)} for a million output tokens"
    misses = f"above {amount(plan.most_rate or 0)} requests/s it misses the bound on {plan.bound}"
    return entries(
        ("Cost", [cost] if plan.cost_per_hour else []),
        ("Limit", [f"{misses}: the {_LIMITS[plan.limit]} binds"]),
        ("Card", [_describe_card(plan)]),
    )


def _levels(levels: list[PlannedLevel]) -> Table:
    columns = {
        "req/s" if levels[0].rate else "clients": [f"{x.rate or x.concurrency:,.8g}" for x in levels],
        "output tokens/s": [_ranged(x, "output_tokens_per_s") for x in levels],
        "batch": [amount(x.effective_batch) for x in levels],
        "mean TTFT ms": ["overloaded" if x.overloaded else _ranged(x, "ttft_ms") for x in levels],
        "mean ITL ms": [_ranged(x, "itl_ms") for x in levels],
        "in SLO": ["" if x.slo_share is None else f"{x.slo_share:.0%}" for x in levels],
        "cost/M tokens": [_cost(x) for x in levels],
        "limit": [_LIMITS.get(x.limit, "") for x in levels],
    }
    return _table(columns, ["In brackets are ranges that should hold the truth 9 times in 10."], "limit")


def _plans(plans: list[Plan]) -> Table:
    levels = [plan.level for plan in plans if plan.level]
    columns = {
        "GPU": [x.gpu + "*" * (not x.checked) for x in plans],
        "tp": [str(x.tp) for x in plans],
        "replicas": [f"{x.replicas:,} ({x.least_replicas}-{x.most_replicas or 'any'})" for x in plans],
        "GPUs": [f"{x.gpus:,}" for x in plans],
        "cost/M tokens": [_cost(x) for x in plans],
        "p99 TTFT ms": [amount(x.ttft_ms.p99 or 0) for x in levels],
        "mean ITL ms": [amount(x.itl_ms.mean) if x.itl_ms.mean else "" for x in levels],
        "most req/s": [amount(x.most_rate or 0) for x in plans],
        "limit": [f"{_LIMITS[x.limit]} ({x.bound})" if x.limit else "" for x in plans],
    }
    notes = ["In brackets are ranges that should hold the replicas truly needed 9 times in 10."]
    notes += ["* This card has not been checked against measurements."] * (not all(x.checked for x in plans))
    return _table(columns, notes, "GPU", "limit")


def _table(columns: dict[str, list[str]], notes: list[str], *texts: str) -> Table:
    header = [name for name, cells in columns.items() if any(cells)]
    rows = [list(row) for row in zip(*(columns[name] for name in header), strict=True)]
    return Table(header, rows, notes, tuple(index for index, name in enumerate(header) if name in texts))


def _ranged(level: PlannedLevel, name: str) -> str:
    if not (mean := level.mean_of(name)):
        return "-"
    ends = level.ranges.get(name)
    return f"{amount(mean)} ({f'{amount(ends.low)}-{amount(ends.high)}' if ends else 'or overloaded'})"


def _cost(priced: Plan | PlannedLevel) -> str:
    return amount(cost) if (cost := priced.cost_per_million_output_tokens) else ""
