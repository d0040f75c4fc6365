"""Communication between GPUs sets the step time.

No server reports the time in its collectives, so this is `possible` at most.
"""

import re
from dataclasses import replace

from batchscope.analysis.causes.base import Assessment, Branch, Fix, Missing, cause, suspected
from batchscope.analysis.causes.curves import beaten_by_another_curve
from batchscope.analysis.evidence.window import Window
from batchscope.records.finding import Cause, Confidence

_GPUS = re.compile(
    r"\btp\D{0,8}(\d{1,2})|(\d{1,2}) ?x? ?(?:gpu|card|node)|(?:gpu|node)s?\D{0,3}(\d{1,2})", re.IGNORECASE
)
_ADVICE = (
    "use fewer GPUs for each copy of the model and run more copies, or split it by layers (pipeline "
    "parallelism). `nvidia-smi topo -m` shows the link: NV# is NVLink, and PHB or SYS passes through the CPU"
)


@cause(Cause.INTERCONNECT_BOUND, Branch.SLOW_STEPS)
def assess(window: Window) -> Assessment | None:
    settings = window.settings
    if found := beaten_by_another_curve(window, _has_fewer_gpus, "on fewer GPUs", Fix(_ADVICE)):
        return replace(found, confidence=Confidence.POSSIBLE)
    if settings.slow_link and settings.tp != 1:
        summary = "the GPUs exchange data at every step, over a slow link"
        evidence = [settings.slow_link + settings.source_of("slow_link")]
        confirm = "the time between a request's tokens falls"
        return suspected("slow_link", summary, evidence, Fix(_ADVICE), confirm)
    if (settings.tp or 1) == 1:
        return None
    is_spread = (settings.nodes or 1) > 1
    return Assessment(Missing("as it spans machines" if is_spread else "if the GPUs have no NVLink"))


def _has_fewer_gpus(*names: str) -> bool:
    counts = [int(next(filter(None, found.groups()))) for name in names if (found := _GPUS.search(name))]
    return len(counts) == 2 and counts[1] < counts[0]
