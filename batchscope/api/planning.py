"""Capacity planning."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import msgspec

from batchscope.analysis.planning import page
from batchscope.analysis.report.html import to_fragment
from batchscope.analysis.report.text import to_text
from batchscope.api.finding import WIDTH
from batchscope.api.options import PathLike, as_name, checked, known_options
from batchscope.errors import InputError, as_our_errors
from batchscope.records.planning import PlanResult, PlanSettings
from batchscope.workflows.destination import Destination
from batchscope.workflows.planning import plan as workflow

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class PlanOptions(TypedDict, total=False):
    model: PathLike
    gpu: PathLike | Iterable[PathLike]
    tp: int
    quant: str
    kv_dtype: str
    expert_parallel: bool
    dp_attention: bool
    replicas: int
    max_batch_size: int
    max_num_tokens: int
    prefix_hit_rate: float
    draft_tokens: int
    acceptance: float
    price: float | str | Mapping[str, float]
    headroom: float
    measured: PathLike | Iterable[PathLike]
    measured_model: PathLike
    measured_gpu: PathLike
    measured_tp: int
    measured_quant: str
    measured_isl: int
    measured_osl: int
    concurrency: int | Iterable[int]
    rate: float | Iterable[float]
    slo: str
    isl: int | str
    osl: int | str
    prefix_tokens: int
    prefixes: int
    turns: int | str
    think_time: float | str
    dataset: PathLike
    arrivals: str
    requests: int


class Plan:
    """What `plan` gives. Every figure is an estimate."""

    def __init__(self, _result: PlanResult, _inputs: list[Path]) -> None:
        self._result, self._inputs = _result, _inputs

    @cached_property
    def levels(self) -> "DataFrame":
        """A row for each level of a curve. A search has none."""
        return _frame(self.to_dict()["levels"])

    @cached_property
    def plans(self) -> "DataFrame":
        """A row for each deployment that a search found, the cheapest first. A curve has none."""
        return _frame(self.to_dict()["plans"])

    def to_dict(self) -> dict[str, Any]:
        """As `diagnose plan --json` prints it."""
        return dict(msgspec.to_builtins(self._result))

    def figure(self) -> "Figure":
        from batchscope.analysis.planning.figure import draw

        if (chart := draw(self._result)) is None:
            raise InputError("No deployment meets the SLO, so there is nothing to draw.")
        return chart

    @as_our_errors()
    def report(self, out: PathLike, *, replace: bool = False) -> Path:
        """Write a .html or .md file."""
        replace = checked("replace", replace, bool)
        to = Destination.choose(Path(as_name(out)), None, workflow.FORMATS, replace=replace)
        workflow.write(self._result, to, self._inputs)
        return Path(out)

    def __str__(self) -> str:
        return to_text(page.opening(self._result) + page.details(self._result), WIDTH)

    def __repr__(self) -> str:
        return f"<Plan {page.title(self._result)!r}>"

    def _repr_html_(self) -> str:
        return to_fragment(page.opening(self._result) + page.details(self._result))


@as_our_errors()
def plan(*, scenario: PathLike | None = None, **options: Unpack[PlanOptions]) -> Plan:
    """Predict a deployment's curve, or find the cheapest one for a rate and an SLO, as `diagnose plan` does.

    Each flag is a keyword: `plan(model="Qwen3-32B", rate=40, slo="ttft=1s", price={"h100": 2.5})`.
    """
    given = known_options(options, PlanOptions.__annotations__)
    if isinstance(gpus := given.get("gpu"), list):
        given["gpu"] = ",".join(map(str, gpus))
    if isinstance(prices := given.get("price"), dict):
        given["price"] = ",".join(f"{name}={price}" for name, price in prices.items())
    if isinstance(path := given.get("measured"), str):
        given["measured"] = [path]
    flags = {name: given.pop(name) for name in PlanSettings.__struct_fields__ if name in given}
    settings, load = workflow.settle_plan(Path(as_name(scenario)) if scenario else None, flags, given)
    return Plan(workflow.plan(settings, load), [Path(name).absolute() for name in settings.measured])


def _frame(records: list[dict[str, Any]]) -> "DataFrame":
    import pandas

    return pandas.json_normalize(records, sep="_")
