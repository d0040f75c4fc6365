"""Time as the core and the simulator see it."""

import time
from typing import Protocol

from batchscope.runtime import now_s


class Clock(Protocol):
    def now_s(self) -> float: ...

    def sleep_until(self, deadline_s: float) -> None: ...


class WallClock:
    def now_s(self) -> float:
        return now_s()

    def sleep_until(self, deadline_s: float) -> None:
        time.sleep(max(0.0, deadline_s - now_s()))


class VirtualClock:
    """Time passes only in sleeps, and at once."""

    def __init__(self, time_s: float = 1_700_000_000.0) -> None:
        self.time_s = time_s

    def now_s(self) -> float:
        return self.time_s

    def sleep_until(self, deadline_s: float) -> None:
        self.time_s = max(self.time_s, deadline_s)
