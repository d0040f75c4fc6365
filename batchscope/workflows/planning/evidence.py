"""Read what --measured names, and fit the performance model to it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from batchscope.analysis.curve import Series
from batchscope.analysis.figures.words import amount
from batchscope.analysis.gain import deployments
from batchscope.analysis.gain.observed import Lengths, Observed
from batchscope.analysis.merge import merge
from batchscope.analysis.period import Period
from batchscope.analysis.planning import measured
from batchscope.analysis.server import Server
from batchscope.analysis.timeline import episodes
from batchscope.errors import InputError
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import MeasuredLoad, Measurement, PerfModel
from batchscope.perf.predict import predict
from batchscope.records.load import Level
from batchscope.records.planning import PlanSettings
from batchscope.records.settings import LoadSettings
from batchscope.workflows.analyze import Inputs, imported_curves

_FAR_OFF = 2.0


@dataclass(frozen=True)
class Fit:
    deployment: Deployment  # that was measured
    model: PerfModel
    kv_tokens: float | None  # of a pool that explains a queue which nothing stated does
    report: list[str]


@dataclass(frozen=True)
class Measured:
    levels: list[Level]
    table: Series | None
    period: Period | None
    load: LoadSettings | None  # a run's

    @classmethod
    def read(cls, names: tuple[str, ...]) -> "Measured":
        inputs = Inputs.gather(names)
        files, run = inputs.read(), inputs.run
        curves = [curve.run.levels for curve in imported_curves(files)] + ([run.read_levels()] if run else [])
        tables = [table for file in files for table in file.tables]
        if len(curves) + len(tables) > 1:
            raise InputError(
                f"--measured holds {len(curves) + len(tables)} curves. Give one, of one deployment."
            )
        logs = merge([log for file in files for log in file.logs] + (run.read_server_logs() if run else []))
        log = max(logs, key=lambda log: len(log.samples), default=None)
        return cls(
            curves[0] if curves else [],
            tables[0] if tables else None,
            episodes(Server(log))[0].period if log else None,
            run.read_manifest().load if run else None,
        )

    @cached_property
    def lengths(self) -> Lengths | None:
        level = max(self.levels, key=lambda level: level.completed, default=None)
        lengths = Observed(period=self.period, level=level).lengths
        return None if lengths.is_guessed else lengths

    def fit(self, deployment: Deployment, asked: Demand, settings: PlanSettings) -> Fit:
        """What neither the evidence nor a --measured flag says is as in the plan."""
        if self.period:
            deployment = deployments.with_limits(deployment, self.period)
        known = self.lengths
        prompt, output = (
            settings.measured_isl or (known and known.prompt),
            settings.measured_osl or (known and known.output),
        )
        demand = replace(
            asked,
            prompt=Tokens.fixed(prompt) if prompt else asked.prompt,
            output=Tokens.fixed(output) if output else asked.output,
        )
        if prompt:
            is_cached = self.load and not (self.period and self.period.settings.prefix_cache is False)
            shared = self.load.prefix_tokens if self.load and is_cached else 0
            demand = replace(demand, hit_rate=shared / demand.prompt.mean, shared_tokens=shared)
        loads = [*measured.of_levels(self.levels, deployment, demand)]
        loads += measured.of_table(self.table, deployment, demand) if self.table else []
        if kv_tokens := measured.pool_that_explains(loads):
            loads = [replace(load, deployment=replace(deployment, kv_tokens=kv_tokens)) for load in loads]
        found: list[Measurement] = [*loads]
        if not loads and self.period:
            stated = Lengths(demand.prompt.mean, demand.output.mean)
            found = measured.of_log(self.period, deployment, stated)
        if not found:
            raise InputError(
                "--measured holds nothing that is timed. It takes a run folder, a load tool's result, a table by "
                "clients of throughput or of TTFT and TPOT, or a log with token rates or step times."
            )
        model = PerfModel().fit(found)
        return Fit(deployment, model, kv_tokens, list(_report(found, model)))


def _report(found: list[Measurement], model: PerfModel) -> Iterator[str]:
    loads = [each for each in found if isinstance(each, MeasuredLoad)]
    for load in loads:
        demand, forecast = load.demand, predict(load.deployment, load.demand, model.constants)
        figures = (
            f"{amount(value)} {unit} (fitted {amount(getattr(forecast, name))})"
            for name, unit in (
                ("output_tokens_per_s", "tokens/s"),
                ("ttft_ms", "ms TTFT"),
                ("tpot_ms", "ms ITL"),
            )
            if (value := getattr(load, name))
        )
        at = f"{demand.clients:,.0f} clients" if demand.clients else f"{demand.rate_per_s:,.3g} requests/s"
        yield f"{at} of {demand.prompt.mean:,.0f}/{demand.output.mean:,.0f} tokens: {', '.join(figures)}"
    if steps := len(found) - len(loads):
        yield f"the times of {steps:,} sizes of step"
    blind = predict(loads[0].deployment, loads[0].demand, PerfModel().constants).tpot_ms
    ratio = predict(loads[0].deployment, loads[0].demand, model.constants).tpot_ms / blind
    if not 1 / _FAR_OFF < ratio < _FAR_OFF:
        yield f"its steps take {ratio:.2g} times what this deployment's should: check the --measured flags, and `diagnose analyze` it"
