"""The keys that vLLM's and SGLang's benchmarks share."""

from msgspec import Struct

from batchscope.analysis.formats.load_tools.result import Figure, stats
from batchscope.records.load import Stats


class ServingReport(Struct, kw_only=True):
    duration: Figure
    completed: Figure
    total_input_tokens: Figure | None = None
    total_output_tokens: Figure = 0
    backend: str | None = None
    max_concurrency: Figure | None = None
    mean_ttft_ms: Figure | None = None
    median_ttft_ms: Figure | None = None
    p90_ttft_ms: Figure | None = None
    p99_ttft_ms: Figure | None = None
    # Their "itl" is between chunks, which may hold several tokens.
    mean_tpot_ms: Figure | None = None
    median_tpot_ms: Figure | None = None
    p90_tpot_ms: Figure | None = None
    p99_tpot_ms: Figure | None = None

    def _stats(self, name: str) -> Stats:
        return stats(*(getattr(self, f"{figure}_{name}_ms") for figure in ("mean", "median", "p90", "p99")))
