"""When an open request is given up."""

import contextlib
import math
from collections.abc import Callable, Iterator, MutableSequence

from batchscope.records.settings import LoadSettings
from batchscope.runtime import now_s

_USUAL_STALL_S = 60
_GRAINS = 50
Cancel = Callable[[], None]
CallLater = Callable[[float, Callable[[], None]], Cancel]


class Deadlines:
    """A request may wait long in a queue, but then others advance. A server that hangs sends to none."""

    def __init__(self, load: LoadSettings, *, is_slow: bool) -> None:
        self.heard_s = 0.0  # when any reply last advanced, to within the grain
        self.heard_by_any_s: MutableSequence[float] = [0.0]  # processes may share it
        self._timeout_s = load.timeout_s
        self._stall_s = load.stall_timeout_s or (_USUAL_STALL_S if load.stream and not is_slow else math.inf)
        self.grain_s = min(self._timeout_s, self._stall_s) / _GRAINS

    def share(self) -> None:
        self.heard_s = self.heard_by_any_s[0] = max(self.heard_s, self.heard_by_any_s[0])

    @property
    def is_silent(self) -> bool:
        """For so long that a request's timeout is the whole server's fault."""
        return now_s() - self.heard_s >= min(self._timeout_s, self._stall_s) / 2

    @contextlib.contextmanager
    def watching(self, call_later: CallLater, expire: Callable[[], None]) -> Iterator[None]:
        sent_s = now_s()
        cancel: Cancel

        def check() -> None:
            nonlocal cancel
            due_s = min(sent_s + self._timeout_s, max(sent_s, self.heard_s + self.grain_s) + self._stall_s)
            if due_s <= now_s():
                expire()
            else:
                cancel = call_later(due_s - now_s(), check)

        cancel = call_later(min(self._timeout_s, self._stall_s), check)
        try:
            yield
        finally:
            cancel()

    def describe(self, sent_s: float) -> str:
        if now_s() - sent_s >= self._timeout_s:
            return f"no complete answer in {self._timeout_s:g} s (--timeout)"
        return f"the server hangs: it sent no token to any client for {self._stall_s:g} s (--stall-timeout)"
