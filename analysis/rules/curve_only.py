"""What can be said of a curve with nothing from the server."""

from batchscope.analysis.curve import Series
from batchscope.analysis.rules import compute, healthy, undetermined
from batchscope.analysis.rules.base import Verdict
from batchscope.records.finding import Confidence

_BATCH_GREW_EXPONENT = 0.6
_SERIAL_GAIN = 1.3
_COLLECT = (
    "run `diagnose analyze --follow http://HOST:PORT/metrics` during the highest level, or "
    "analyze this again "
    "beside the server's log and launch command"
)
_QUEUES = [
    "batch_size_cap",
    "kv_pool_exhausted",
    "token_budget_cap",
    "static_batching",
    "frontend_serialized",
]


def describe(series: Series) -> Verdict:
    curve, first = series.curve, series.points[0]
    if curve is None:
        return one_level(series.top.concurrency)
    if curve.still_climbs:
        return healthy.verdict(Confidence.LIKELY, "throughput still rises", [])
    lower, top, shape = curve.lower, curve.top, "is flat" if curve.flat else "is levelling off"
    per_user = ["if these are each client's speeds, put 'per user' in the heading"] if series.place else []
    if curve.has_fallen:
        candidates = ["preemption_thrash", "host_bound, past the largest CUDA graph", "client_limited"]
        return undetermined.verdict("throughput falls as clients are added", per_user, _COLLECT, candidates)
    if lower.itl_s and top.itl_s:
        gaps = f"the time between tokens went from {lower.itl_s * 1e3:,.1f} to {top.itl_s * 1e3:,.1f} ms"
        if top.itl_s / lower.itl_s * curve.gain >= curve.step ** (0.2 + _BATCH_GREW_EXPONENT):
            evidence = [
                f"{gaps}, so the new clients run and do not queue",
                "a server bound by its CPU would look the same",
            ]
            return compute.full_device(
                Confidence.POSSIBLE, f"throughput {shape}: a larger batch mostly makes steps longer", evidence
            )
        evidence = [f"{gaps}, so the new clients mostly wait"]
        if series.unit == "tokens/s":
            evidence.append(
                f"about {top.throughput * top.itl_s:,.0f} of {top.concurrency:,} generate at once"
            )
        return undetermined.verdict(f"throughput {shape}, and requests queue", evidence, _COLLECT, _QUEUES)
    if (
        first.concurrency == 1
        and max(point.throughput for point in series.points) < _SERIAL_GAIN * first.throughput
    ):
        candidates = [
            "batch_size_cap of 1",
            "frontend_serialized",
            "client_limited",
            "a KV pool that holds one request",
        ]
        return undetermined.verdict(
            "throughput is flat from one client on, as if requests ran in turn",
            per_user,
            _COLLECT,
            candidates,
        )
    streams = top.throughput / first.throughput * first.concurrency
    evidence = [f"the top is worth {streams:,.1f} clients at the first level's speed"]
    return undetermined.verdict(
        f"throughput {shape}", evidence, _COLLECT, [*_QUEUES[:2], "compute_saturated", "client_limited"]
    )


def one_level(concurrency: int) -> Verdict:
    levels = f"1,{max(2, concurrency)},{2 * max(2, concurrency)}"
    summary = "one level cannot show whether throughput still rises"
    return undetermined.verdict(summary, [], f"run `diagnose sweep --url URL --concurrency {levels}`")
