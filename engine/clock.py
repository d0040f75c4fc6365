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
