"""Scrape a server without changing what it does.

trtllm-serve's /metrics is a JSON list that each reading empties, and some revisions hold up every stream for
2 s to answer it. Its Prometheus route does neither.
"""

from dataclasses import replace

from batchscope.errors import InputError
from batchscope.loadgen.address import Address
from batchscope.runtime import now_s

TRTLLM_PATH = "/prometheus/metrics"
HOW_TO_WATCH_TRTLLM = (
    f"trtllm-serve has {TRTLLM_PATH} when return_perf_metrics and enable_iter_perf_stats are on. "
    "Its log will do too."
)
_SLOW_S = 1.0


class WouldDisturb(InputError):
    pass


class MetricsRoute:
    def __init__(self, address: Address, *, is_asked_for: bool) -> None:
        self.address, self._is_asked_for = address, is_asked_for
        self._harm: str | None = None

    def get(self, timeout_s: float) -> tuple[int, bytes]:
        if self._harm:
            self._move(timeout_s)
        asked_s = now_s()
        status, body = self.address.get(timeout_s=timeout_s)
        if status == 200 and body.lstrip().startswith(b"["):
            if now_s() - asked_s > _SLOW_S:
                self._harm = "it answers so slowly that it may be holding up the server's streams"
            elif not self._is_asked_for:
                self._harm = "each reading takes the server's statistics from its other readers"
        return status, body

    def _move(self, timeout_s: float) -> None:
        path = self.address.parts.path.removesuffix("/metrics") + TRTLLM_PATH
        other = replace(self.address, parts=self.address.parts._replace(path=path))
        if self.address.parts.path.endswith(TRTLLM_PATH) or other.get(timeout_s=timeout_s)[0] != 200:
            raise WouldDisturb(f"{self.address.url} is not read again: {self._harm}. {HOW_TO_WATCH_TRTLLM}")
        self.address, self._harm = other, None
