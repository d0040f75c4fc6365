"""Serve a watch's findings as Prometheus metrics. docs/fleets.md lists them."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from batchscope.errors import InputError
from batchscope.loadgen.address import is_loopback
from batchscope.records.finding import Finding
from batchscope.records.fleet import ReplicaRow
from batchscope.terminal import notify

# Each gauge of a replica, with its field, the factor to its unit, and its help.
_OF_A_REPLICA = {
    "running_requests": ("running", 1, "Requests in its batch."),
    "waiting_requests": ("waiting", 1, "Requests that wait in it."),
    "output_tokens_per_second": ("output_tokens_per_s", 1, "Tokens that it generates."),
    "step_seconds": ("step_ms", 1e-3, "The time between a request's tokens."),
    "kv_usage_ratio": ("kv_usage", 1, "The share of its KV pool that is written."),
    "prefix_hit_ratio": ("prefix_hit_rate", 1, "The share of prompt tokens that its cache serves."),
}


class Exporter(Collector):
    def __init__(self) -> None:
        self._families: list[GaugeMetricFamily] = []

    def collect(self) -> list[GaugeMetricFamily]:
        return self._families

    def update(
        self, findings: Sequence[Finding], rows: Sequence[ReplicaRow], is_up: Mapping[str, bool]
    ) -> None:
        alone = [row.name for row in rows] if len(rows) == 1 else [""]
        # The first of each cause on a replica stands, as a series may not come twice.
        held = {(x.cause.value, name): x for x in reversed(findings) for name in x.replicas or alone}
        gains = {
            x.cause.value: x.predicted_gain.throughput_ratio for x in reversed(findings) if x.predicted_gain
        }
        families = [
            _gauge(
                "finding",
                "1 for each cause that holds on a replica now.",
                ("cause", "replica", "confidence", "knob"),
                {(*key, x.confidence.value, x.knob or ""): 1 for key, x in held.items()},
            ),
            _gauge(
                "predicted_gain_ratio",
                "The estimated throughput after a cause's fix, over that now.",
                ("cause",),
                {(cause,): ratio.best for cause, ratio in gains.items() if ratio},
            ),
            _gauge(
                "source_up",
                "Whether its last reading succeeded.",
                ("source",),
                {(x,): up for x, up in is_up.items()},
            ),
            _gauge("last_diagnosis_timestamp_seconds", "When these were made.", (), {(): time.time()}),
        ]
        for name, (field, factor, text) in _OF_A_REPLICA.items():
            values: dict[tuple[str, ...], float | None] = {
                (row.name,): (value := getattr(row, field)) and value * factor for row in rows
            }
            families.append(_gauge(f"replica_{name}", text, ("replica",), values))
        self._families = families


def _gauge(
    name: str, text: str, labels: Sequence[str], values: Mapping[tuple[str, ...], float | None]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"batchscope_{name}", text, labels=labels)
    for key, value in values.items():
        if value is not None:
            family.add_metric([each.encode(errors="replace").decode() for each in key], value)
    return family


@contextlib.contextmanager
def exporting(host: str, port: int) -> Iterator[Exporter]:
    exporter, registry = Exporter(), CollectorRegistry()
    registry.register(exporter)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot export on {host}, port {port}: {getattr(error, 'strerror', error)}."
        ) from error
    reach = "" if is_loopback(host) else " Anyone who can reach that sees the replicas' names."
    shown = f"[{host}]" if ":" in host else host
    notify(f"Serving the findings at http://{shown}:{server.server_port}/metrics.{reach}")
    try:
        yield exporter
    finally:
        server.shutdown()
        server.server_close()
