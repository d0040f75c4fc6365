"""What a load tool says of one run, and the level that this amounts to. docs/inputs.md has the mapping."""

from dataclasses import dataclass

from batchscope.analysis.formats.fields import MOST_COUNTED
from batchscope.records.load import Audit, Level, Stats

AT_THE_CAP = 0.8  # a load that keeps this share of its cap in flight has become a closed loop
_ALONE = 1.2  # requests in flight
_QUEUED_SHARE = 0.2  # of the requests in flight
_DELIVERED_SHARE = 0.8  # tools pause between requests, and that alone costs them up to a tenth
_SERVED_SHARE = 0.9
_LEAST_LOADED_SHARE = 0.25  # of the run


class Unusable(Exception):
    """Its text says why, and follows "the result cannot be used: "."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Means are over the whole run, ramp-up and drain included."""

    completed: int
    failed: int
    duration_s: float
    output_tokens: float
    input_tokens: float | None
    ttft_ms: Stats
    itl_ms: Stats  # of each request's time per token after its first
    latency_ms: Stats
    clients: int | None = None  # the most in flight that the load allowed
    rate: float | None = None
    is_paced: bool = False  # clients may pause, or join late
    send_delay_ms: float = 0.0
    start_s: float = 0.0  # 0 where the file has no clock
    least_ttft_ms: float | None = None
    least_latency_ms: float | None = None
    most_latency_ms: float | None = None
    least_output_tokens: float | None = None
    max_batch_size: int | None = None
    # A tool that cuts requests off at its window's edges measures these better than the totals give them.
    stated_tokens_per_s: float | None = None
    stated_in_flight: float | None = None
    stated_decode_ms: float | None = None

    def __post_init__(self) -> None:
        if not self.completed + self.failed:
            raise Unusable("no request had ended")
        if self.completed and self.output_tokens < 1:
            raise Unusable("no output token was counted, and only text generation can be diagnosed")
        if self.completed and not (self.duration_s >= 1e-6 and self.latency_ms.mean):
            raise Unusable("the run's duration or its latencies are missing")
        if self.in_flight > MOST_COUNTED:
            raise Unusable("its figures put an impossible number of requests in flight")

    @property
    def tokens_per_s(self) -> float:
        return (self.stated_tokens_per_s or self.output_tokens / self.duration_s) if self.completed else 0.0

    @property
    def requests_per_s(self) -> float:
        return self.tokens_per_s * self.completed / self.output_tokens if self.completed else 0.0

    @property
    def in_flight(self) -> float:
        return self.stated_in_flight or self._mean_count(self.latency_ms.mean or 0)

    @property
    def is_alone(self) -> bool:
        return self.in_flight <= _ALONE

    @property
    def open_rate(self) -> float | None:
        return None if self.clients and self.in_flight >= AT_THE_CAP * self.clients else self.rate

    @property
    def closed_clients(self) -> int | None:
        """How many were meant to be in flight at all times."""
        if not self.clients or self.open_rate:
            return None
        clients = min(self.clients, max(self.completed + self.failed, round(self.in_flight)))
        return None if self.is_paced and self._falls_short(clients) else clients

    def level(self, prefill_ms: float | None) -> Level:
        """`prefill_ms` is the TTFT of a request that does not queue."""
        ttft_ms, rate, audit = self.ttft_ms.mean, self.open_rate, self._audit()
        if ttft_ms:
            decode_ms = self.stated_decode_ms or max(0.0, (self.latency_ms.mean or 0) - ttft_ms)
            decoding = self._mean_count(decode_ms)
            batch = decoding + self._mean_count(min(ttft_ms, prefill_ms or 0))
        else:
            decoding, batch = None, self._mean_count(self._unqueued_latency_ms())
        if not audit:
            batch = self._at_full_load(batch)
        return Level(
            concurrency=self.closed_clients or max(1, round(self.in_flight)),
            rate=rate and float(f"{rate:.4g}"),
            capped_rate=None if rate else self.rate,
            valid=audit is None,
            completed=self.completed,
            failed=self.failed,
            failures={},
            mean_input_tokens=(self.completed and (self.input_tokens or 0) / self.completed) or None,
            output_tokens=round(self.output_tokens),
            output_tokens_estimated=False,
            output_tokens_per_s=round(self.tokens_per_s, 3),
            overall_output_tokens_per_s=round(self.tokens_per_s, 3),
            requests_per_s=round(self.requests_per_s, 6),
            effective_batch=round(min(batch, self.max_batch_size or batch, self.clients or batch), 3),
            effective_batch_estimated=True,
            decoding=decoding and round(decoding, 3),
            ttft_ms=self.ttft_ms,
            itl_ms=self.itl_ms,
            latency_ms=self.latency_ms,
            least_ttft_ms=self.least_ttft_ms and round(self.least_ttft_ms, 3),
            start_s=self.start_s,
            full_load_end_s=self.start_s + self._loaded_s(),
            end_s=self.start_s + self.duration_s,
            audit=audit,
            simulated=False,
        )

    def _mean_count(self, each_ms: float) -> float:
        """Little's law: how many requests are at once in a stage that takes each this long."""
        return self.requests_per_s * each_ms / 1e3

    def _unqueued_latency_ms(self) -> float:
        """The quickest reply waited for no other. Without its length, a short one would pass for that."""
        mean_ms = self.latency_ms.mean or 0
        if not (self.least_latency_ms and self.least_output_tokens and self.completed):
            return mean_ms
        times = self.output_tokens / self.completed / self.least_output_tokens
        return min(mean_ms, self.least_latency_ms * times)

    def _at_full_load(self, batch: float) -> float:
        """The drain lowers the mean batch, unless there is a queue to fill it from."""
        clients, in_flight = self.closed_clients, self.in_flight
        if clients and in_flight and batch >= (1 - _QUEUED_SHARE) * in_flight:
            return batch * max(1.0, self._most_delivered(clients) / in_flight)
        return batch

    def _loaded_s(self) -> float:
        """Until the drain, which is taken to be linear."""
        if rate := self.open_rate:
            return min(self.duration_s, self.completed / rate)
        missing_share = max(0.0, 1 - self.in_flight / self.closed_clients) if self.closed_clients else 0
        return self.duration_s * max(_LEAST_LOADED_SHARE, 1 - 2 * missing_share)

    def _most_delivered(self, clients: int) -> float:
        """Each client is idle while the tool gets its next request out."""
        latency_ms = self.latency_ms.mean or 0
        return clients * latency_ms / (latency_ms + self.send_delay_ms) if latency_ms else clients

    def _falls_short(self, clients: int) -> bool:
        """By more than a drain as long as the slowest request explains."""
        if self.completed < _SERVED_SHARE * (self.completed + self.failed):
            return False  # failures are reported in their own right
        slowest_ms = self.most_latency_ms or self.latency_ms.p99
        least = clients * (1 - slowest_ms / 1e3 / self.duration_s) if slowest_ms else 0
        pairs = ((self.in_flight, least), (self._most_delivered(clients), clients))
        return any(seen < min(_DELIVERED_SHARE * meant, meant - 1) for seen, meant in pairs)

    def _audit(self) -> Audit | None:
        if not ((clients := self.closed_clients) and self._falls_short(clients)):
            return None
        problems = [f"on average only {self.in_flight:,.1f} of {clients:,} requests were in flight"]
        if self.send_delay_ms >= 1:
            problems.append(f"a request waited {self.send_delay_ms:,.0f} ms to be sent, on average")
        return Audit(delivered_concurrency=round(self.in_flight, 2), problems=problems)
