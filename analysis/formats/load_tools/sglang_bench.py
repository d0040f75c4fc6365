"""What SGLang's serving benchmark appends to its --output-file, a line for each run."""

import math

from msgspec import Struct, field

from batchscope.analysis.formats.load_tools.result import Figure, Result, known
from batchscope.analysis.formats.load_tools.serving_bench import ServingReport
from batchscope.analysis.formats.load_tools.summary import Summary
from batchscope.records.server_log import ServerKind

TOOL = "SGLang's benchmark"
SIGNS = (
    rb'"dataset_name"\s*:',
    rb'"max_concurrency"\s*:',
    rb'"(?:server_info|total_output_tokens_retokenized)"\s*:',
)


class _Server(Struct, kw_only=True):
    model_path: str | None = None
    max_running_requests: int | None = None
    max_total_num_tokens: int | None = None
    dp_size: int | None = None
    attn_dp_size: int | None = None


class Report(ServingReport, kw_only=True):
    tag: str | None = None
    request_rate: float | str | None = None  # or "trace"; an infinite one sends as fast as the cap allows
    server_info: _Server | None = None
    errors: list[str | None] = field(default_factory=list)  # needs --output-details
    mean_e2e_latency_ms: Figure | None = None
    median_e2e_latency_ms: Figure | None = None
    p90_e2e_latency_ms: Figure | None = None
    p99_e2e_latency_ms: Figure | None = None

    def results(self, source: str) -> list[Result]:
        completed, failed = int(self.completed), sum(map(bool, self.errors))
        asked, is_trace = self.request_rate, self.request_rate == "trace"
        rate = asked if isinstance(asked, float) and 0 < asked < math.inf else None
        is_all_at_once = not (rate or is_trace or self.max_concurrency)
        summary = Summary(
            completed=completed,
            failed=failed,
            duration_s=self.duration,
            output_tokens=self.total_output_tokens,
            input_tokens=self.total_input_tokens,
            ttft_ms=self._stats("ttft"),
            itl_ms=self._stats("tpot"),
            latency_ms=self._stats("e2e_latency"),
            clients=completed + failed if is_all_at_once else int(self.max_concurrency or 0) or None,
            rate=rate,
            is_paced=is_trace,
        )
        info = self.server_info or _Server()
        # With several engines, some of its limits are of one and some of all.
        is_one = (info.dp_size or 1) == (info.attn_dp_size or 1) == 1
        limits = known(max_batch_size=info.max_running_requests, kv_tokens=info.max_total_num_tokens)
        return [
            Result(
                source=source,
                tool=TOOL,
                model=info.model_path,
                figures=summary,
                load=known(arrivals="poisson" if rate else None),
                server={name: value for name, value in limits.items() if is_one and int(value) > 0},
                server_kind=ServerKind.SGLANG if self.server_info else None,
                target=f"{self.backend} {self.tag}",
            )
        ]
