"""SGLang's router. Its workers are other servers, and are read as those."""

from batchscope.analysis.formats.metrics.scrape import Metrics, Readings, growth
from batchscope.analysis.servers.base import ServerDefinition
from batchscope.analysis.servers.knobs import Knob, chosen
from batchscope.records.server_log import Router, ServerKind, Worker

_WHERE = "the router's command"
_FEW_REQUESTS = "4"


def _routes(router: Router, readings: Readings, earlier: Readings) -> None:
    """A lone scrape counts requests since the router's start. A series appears with its first request."""
    for engine, reading in readings.items():
        router.policy = reading.info.get("policy", router.policy)
        if not (url := reading.labels.get("worker")):
            continue
        worker, before = router.workers.setdefault(url, Worker(line=reading.line)), earlier.get(engine)
        worker.is_healthy = reading.values.get("healthy", 1) == 1
        if not worker.is_healthy:
            continue
        grown = growth(reading, before, "served")
        served = reading.count("served") or 0 if grown is None else grown
        worker.requests = served + worker.requests * (worker.scrapes > 1)
        if (in_flight := reading.count("in_flight")) is not None:
            worker.in_flight = in_flight + (worker.in_flight or 0)
        worker.scrapes += 1


def _balance(policy: str | None) -> Knob | None:
    if policy == "cache_aware":
        why = (
            ". It sends like prompts to one worker until that holds so many more than another: 64 by default"
        )
        return chosen("--balance-abs-threshold", _FEW_REQUESTS, _WHERE, why)
    return None if policy in ("round_robin", None) else chosen("--policy", "round_robin", _WHERE)


def _by_prefix(policy: str | None) -> Knob | None:
    why = ", so that a conversation stays with one replica"
    return None if policy == "cache_aware" else chosen("--policy", "cache_aware", _WHERE, why)


SERVER = ServerDefinition(
    kind=ServerKind.SGLANG_ROUTER,
    title="SGLang's router",
    collect="analyze its workers' logs or metrics too, after a minute of load",
    metrics=Metrics(
        "smg_",
        {
            "served": "worker_cb_outcomes_total",
            "in_flight": "worker_requests_active",
            "healthy": "worker_health",
            "policy_info": "worker_selection_total",
        },
        routes=_routes,
    ),
    balance_workers=_balance,
    route_by_prefix=_by_prefix,
)
