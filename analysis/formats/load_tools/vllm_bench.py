"""What `vllm bench serve` writes with --save-result or --append-result."""

import math
import re
from statistics import fmean, quantiles

from msgspec import field

from batchscope.analysis.formats.load_tools.result import Figure, Result, Timing, clock_s, known, stats
from batchscope.analysis.formats.load_tools.serving_bench import ServingReport
from batchscope.analysis.formats.load_tools.summary import Summary
from batchscope.records.load import Stats
from batchscope.records.server_log import ServerKind

TOOL = "vllm bench serve"
SIGNS = (rb'"model_id"\s*:', rb'"(?:num_prompts|tokenizer_id)"\s*:')


class Report(ServingReport, kw_only=True):
    failed: Figure | None = None
    num_prompts: Figure | None = None
    date: str | None = None  # when it ended
    label: str | None = None
    model_id: str | None = None
    request_rate: float | None = None  # "inf" sends as fast as the cap allows
    burstiness: float | None = None
    ramp_up_strategy: str | None = None
    mean_e2el_ms: Figure | None = None
    median_e2el_ms: Figure | None = None
    p90_e2el_ms: Figure | None = None
    p99_e2el_ms: Figure | None = None
    # Each request's, in seconds. Most need --save-detailed.
    start_times: list[Figure] = field(default_factory=list)
    ttfts: list[Figure] = field(default_factory=list)
    latencies: list[Figure] = field(default_factory=list)
    output_lens: list[Figure] = field(default_factory=list)  # 0 for a request that failed
    # `vllm bench sweep serve` adds the server's options that it varied.
    max_num_seqs: int | str | None = None
    max_num_batched_tokens: int | str | None = None

    def results(self, source: str) -> list[Result]:
        completed, timings = int(self.completed), self._timings()
        failed = int(max(0, (self.num_prompts or 0) - completed) if self.failed is None else self.failed)
        rate = self.request_rate if self.request_rate and 0 < self.request_rate < math.inf else None
        is_all_at_once = not (rate or self.ramp_up_strategy or self.max_concurrency)
        summary = Summary(
            completed=completed,
            failed=failed,
            duration_s=self.duration,
            output_tokens=self.total_output_tokens,
            input_tokens=self.total_input_tokens,
            ttft_ms=self._stats("ttft"),
            itl_ms=self._stats("tpot"),
            latency_ms=self._latency(),
            clients=completed + failed if is_all_at_once else int(self.max_concurrency or 0) or None,
            rate=rate,
            is_paced=bool(self.ramp_up_strategy),
            start_s=max(0.0, clock_s(self.date, "%Y%m%d-%H%M%S") - self.duration),
            least_ttft_ms=min((each_s * 1e3 for each_s in self.ttfts if each_s), default=None),
            most_latency_ms=max(self.latencies, default=0) * 1e3,
        )
        arrivals = "poisson" if rate and self.burstiness == 1 else None
        server = known(
            max_batch_size=_count(self.max_num_seqs), max_num_tokens=_count(self.max_num_batched_tokens)
        )
        return [
            Result(
                source=source,
                tool=TOOL,
                model=self.model_id,
                figures=summary,
                timings=timings,
                load=known(arrivals=arrivals),
                server=server,
                server_kind=ServerKind.VLLM if server else None,
                target=f"{self.backend} {self.label}",
            )
        ]

    def _latency(self) -> Stats:
        """Its statistics are saved only when asked for."""
        if (stated := self._stats("e2el")).mean:
            return stated
        each_ms = [each_s * 1e3 for each_s in self.latencies if each_s]
        if 1 < len(each_ms) == self.completed:
            cuts = quantiles(each_ms, n=100, method="inclusive")
            return stats(fmean(each_ms), cuts[49], cuts[89], cuts[98])
        if not (self.completed >= 1 and self.mean_ttft_ms):
            return Stats()
        gaps = max(0.0, self.total_output_tokens / self.completed - 1)
        return stats(self.mean_ttft_ms + gaps * (self.mean_tpot_ms or 0), None, None, None)

    def _timings(self) -> list[Timing]:
        columns = zip(self.start_times, self.ttfts, self.latencies, self.output_lens, strict=False)
        return [
            Timing(start_s, ttft_s * 1e3, latency_s * 1e3, tokens)
            for start_s, ttft_s, latency_s, tokens in columns
            if tokens
        ]


def _count(value: int | str | None) -> int | None:
    """--metadata gives these keys too, as any text."""
    return (int(str(value)) or None) if re.fullmatch("[0-9]{1,9}", str(value)) else None
