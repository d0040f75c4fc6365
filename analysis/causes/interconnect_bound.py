"""Communication between GPUs sets the step time.

No server reports the time in its collectives, so this is `possible` at most.
"""

import re

from batchscope.analysis.causes.base import Assessment, Branch, Fix, Missing, TimeLost, cause, suspected
from batchscope.analysis.evidence.window import Window
from batchscope.analysis.stats.curve import Series
from batchscope.records.finding import Cause, Confidence

_GPUS = re.compile(
    r"\btp\D{0,8}(\d{1,2})|(\d{1,2}) ?x? ?(?:gpu|card|node)|(?:gpu|node)s?\D{0,3}(\d{1,2})", re.IGNORECASE
)
_ADVICE = (
    "use fewer GPUs for each copy of the model and run more copies, or split it by layers (pipeline "
    "parallelism). `nvidia-smi topo -m` shows the link: NV# is NVLink, and PHB or SYS passes through the CPU"
)
_CONFIRM = "the time between a request's tokens falls"


@cause(Cause.INTERCONNECT_BOUND, Branch.SLOW_STEPS)
def assess(window: Window) -> Assessment | None:
    settings = window.settings
    if (compared := window.gain_in_another_table(_has_fewer_gpus)) and compared[0] > 1:
        gain, other = compared
        summary = f"on fewer GPUs, throughput is {gain:.2f} times as high"
        return Assessment(
            TimeLost(1 - 1 / gain),
            summary,
            [f"that is the curve {other.name!r}"],
            Fix(_ADVICE),
            _CONFIRM,
            Confidence.POSSIBLE,
            basis="two curves of a table",
        )
    if settings.slow_link and settings.tp != 1:
        summary = "the GPUs exchange data at every step, over a slow link"
        return suspected(
            "slow_link",
            summary,
            [settings.slow_link + settings.source_of("slow_link")],
            Fix(_ADVICE),
            _CONFIRM,
        )
    if (settings.tp or 1) > 1:
        return Assessment(
            Missing(
                "as the GPUs are on several machines"
                if (settings.nodes or 1) > 1
                else "if the GPUs have no NVLink"
            )
        )
    return None


def _has_fewer_gpus(own: Series, other: Series) -> bool:
    counts = [
        int(next(filter(None, found.groups()))) for each in (own, other) if (found := _GPUS.search(each.name))
    ]
    return len(counts) == 2 and counts[1] < counts[0]
