"""Read what --measured names, and fit the performance model to it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from msgspec import structs

from batchscope.analysis.causes.base import counted
from batchscope.analysis.diagnosis import deployments
from batchscope.analysis.diagnosis.judge import Judgement
from batchscope.analysis.diagnosis.observed import Lengths, Observed
from batchscope.analysis.diagnosis.timeline import join_by_cause
from batchscope.analysis.evidence.merge import merge
from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.evidence.stretches import windows_of
from batchscope.analysis.evidence.window import Context, Window
from batchscope.analysis.planning import measured
from batchscope.analysis.stats.amounts import amount
from batchscope.analysis.stats.curve import Series
from batchscope.errors import InputError
from batchscope.perf.cards import Card
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import MeasuredLoad, Measurement, PerfModel
from batchscope.perf.hints import Hints
from batchscope.perf.predict import predict, step_of
from batchscope.perf.prior import PRIOR
from batchscope.perf.step_time import StepTime
from batchscope.records.iteration import EngineInfo
from batchscope.records.load import Level
from batchscope.records.planning import PlanSettings
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.records.settings import LoadSettings
from batchscope.workflows.analyze import Inputs, imported_curves
from batchscope.workflows.planning import choices
from batchscope.workflows.selection import select_logs

_FAR_OFF = 2.0
_MOST_LOADS = 64
_UNITS = {"output_tokens_per_s": "tokens/s", "ttft_ms": "ms TTFT", "tpot_ms": "ms ITL"}


@dataclass(frozen=True)
class Fit:
    deployment: Deployment  # that was measured
    measurements: list[Measurement]
    model: PerfModel
    limit: str | None  # what held its requests back, in words
    is_simulated: bool

    @property
    def hints(self) -> Hints:
        return Hints(shape=self.deployment.shape, tp=self.deployment.tp, precision=self.deployment.precision)

    @property
    def report(self) -> list[str]:
        source = "simulated figures" if self.is_simulated else "measurements"
        return [
            f"{source} of {choices.describe(self.deployment)}; the --measured-... flags correct that",
            *self._lines(),
        ]

    def model_for(self, deployment: Deployment, notes: list[str]) -> PerfModel:
        if _hardware(deployment) == _hardware(self.deployment):
            return self.model
        notes.append("for another card, model, --tp or --quant than was measured, half of the fit is kept")
        return self.model.carried()

    def _lines(self) -> Iterator[str]:
        loads = [each for each in self.measurements if isinstance(each, MeasuredLoad)]
        for load in loads:
            demand, fitted = load.demand, predict(load.deployment, load.demand, self.model.constants)
            figures = ", ".join(
                f"{amount(value)} {unit} (fitted {amount(getattr(fitted, name))})"
                for name, unit in _UNITS.items()
                if (value := getattr(load, name))
            )
            at = f"concurrency {demand.clients:,.0f}" if demand.clients else f"rate {demand.rate_per_s:,.3g}"
            yield f"{at}, {demand.prompt.mean:,.0f}/{demand.output.mean:,.0f} tokens: {figures}"
        if steps := len(self.measurements) - len(loads):
            yield f"the times of {steps:,} sizes of step"
        step = step_of(self.deployment, Demand(prompt=Tokens.fixed(1000), output=Tokens.fixed(1)), 8, 0)
        ratio = StepTime(self.deployment, self.model.constants).ms(step) / StepTime(
            self.deployment, PRIOR
        ).ms(step)
        if not 1 / _FAR_OFF < ratio < _FAR_OFF:
            yield f"its steps take {ratio:.2g} times what they should: is that the deployment?"


def _heaviest(log: ServerLog) -> Window:
    return join_by_cause(windows_of(Replica(log), Context()))[0].judgement.window


def _hardware(deployment: Deployment) -> object:
    return deployment.shape.parameters, deployment.card, deployment.tp, deployment.precision


@dataclass(frozen=True)
class Measured:
    settings: PlanSettings
    levels: list[Level]
    table: Series | None
    window: Window | None
    model: str | None  # as the server named it
    prefix_tokens: int  # that a run's prompts shared, and its server cached
    engine: EngineInfo | None = None

    @classmethod
    def read(cls, settings: PlanSettings) -> Self:
        inputs = Inputs.gather(settings.measured)
        files, run = inputs.read(), inputs.run
        imported, tables = imported_curves(files), [table for file in files for table in file.tables]
        if (count := len(imported) + len(tables) + bool(run)) > 1:
            raise InputError(f"--measured holds {count} curves. Give one, of one deployment.")
        logs = merge(select_logs(files, inputs.options)[0] + (run.read_server_logs() if run else []))
        log = max(logs, key=lambda log: len(log.samples), default=None)
        window, table = _heaviest(log) if log else None, tables[0] if tables else None
        if not run:
            levels, model = (imported[0].run.levels, imported[0].run.model) if imported else ([], None)
            return cls(settings, levels, table, window, model, 0)
        manifest = run.read_manifest()
        is_cached = (
            manifest.engine_info.prefix_cache
            if manifest.engine_info
            else not log or log.settings.prefix_cache is not False
        )
        return cls(
            settings,
            run.read_levels(),
            None,
            window,
            manifest.load.model,
            manifest.load.prefix_tokens * is_cached,
            manifest.engine_info,
        )

    @cached_property
    def lengths(self) -> Lengths | None:
        level = max(self.levels, key=lambda level: level.completed, default=None)
        window = self.window or Window(Replica(ServerLog(source="", server=ServerKind.ANY)))
        lengths = Observed(window=replace(window, context=Context(level=level))).lengths
        return None if lengths.is_guessed else lengths

    def with_lengths(self, load: LoadSettings) -> LoadSettings:
        """Those that were measured, where the plan states none."""
        prompt, output = self._prompt_and_output
        if load.dataset:
            return load
        if prompt and not load.isl:
            load = structs.replace(
                load, isl=round(prompt), prefix_tokens=load.prefix_tokens or self.prefix_tokens
            )
        return structs.replace(load, osl=load.osl or (round(output) if output else None))

    def fit(self, asked: Hints, cards: list[Card], demand: Demand) -> Fit:
        """What neither the evidence nor a --measured flag says is as in the plan."""
        settings, window = self.settings, self.window
        hints = Hints.parse(
            settings.measured_model, settings.measured_gpu, settings.measured_tp, settings.measured_quant
        ).or_engine(self.engine)
        if window:
            hints = deployments.with_settings(hints, window.settings)
            if window.settings.launched:  # so what it does not state has its default
                own = hints.shape.precision if hints.shape else None
                hints = replace(hints, tp=hints.tp or 1, precision=hints.precision or own)
        likely = deployments.likely_cards(hints, window)
        if not likely and len(cards) != 1:
            raise InputError("Say which card was measured, with --measured-gpu.")
        prompt, output = self._prompt_and_output
        if prompt:
            demand = Demand(
                prompt=Tokens.fixed(prompt),
                output=demand.output,
                hit_rate=min(1, self.prefix_tokens / prompt),
                shared_tokens=self.prefix_tokens,
            )
        demand = replace(demand, output=Tokens.fixed(output)) if output else demand
        hints = choices.filled(hints.or_model(self.model), asked)
        # Limits, replicas and speculation are what the plan asks about, so the measured server had none.
        one = PlanSettings(kv_dtype=settings.kv_dtype, dp_attention=settings.dp_attention)
        fits = [self._fit(choices.deployment_of(one, hints, card), demand) for card in likely or cards]
        best = min(fits, key=lambda fit: fit.model.misfit)
        if measured.beats_the_card(best.deployment, best.model):
            raise InputError(
                f"--measured is faster than {choices.describe(best.deployment)} can read its weights. If it "
                "is of another deployment, say which with the --measured-... flags. Else check its units, "
                "and that it counts output tokens alone and had no speculation."
            )
        return best

    @property
    def _prompt_and_output(self) -> tuple[float | None, float | None]:
        prompt, output = (self.lengths.prompt, self.lengths.output) if self.lengths else (None, None)
        return self.settings.measured_isl or prompt, self.settings.measured_osl or output

    def _fit(self, deployment: Deployment, demand: Demand) -> Fit:
        if self.window:
            deployment = deployments.with_limits(deployment, self.window)
        if deployment.kv_tokens is None and deployment.free_bytes <= 0:
            raise InputError(
                f"{choices.describe(deployment)} does not fit, so it was not measured. Say what was, with "
                "--measured-model, --measured-gpu, --measured-tp and --measured-quant."
            )
        loads = [*measured.of_levels(self.levels, deployment, demand)]
        loads += measured.of_table(self.table, deployment, demand) if self.table else []
        loads = loads[:: 1 + len(loads) // _MOST_LOADS]
        if limit := measured.batch_limit(loads):
            loads = [
                replace(load, deployment=replace(deployment, max_batch_size=limit, kv_tokens=math.inf))
                for load in loads
            ]
        found: list[Measurement] = [*loads]
        if not loads and self.window:
            found = measured.of_log(self.window, deployment, Lengths(demand.prompt.mean, demand.output.mean))
        if not found:
            raise InputError(
                "--measured holds nothing that is timed. It takes a run folder, a load tool's result, a "
                "table of throughput or of mean TTFT and TPOT by clients, or a log with rates or step times."
            )
        is_simulated = any(level.simulated for level in self.levels) or bool(
            self.window and self.window.replica.log.simulated
        )
        held = self._describe_limit(deployment, loads, limit)
        return Fit(deployment, found, PerfModel().fit(found), held, is_simulated)

    def _describe_limit(
        self, deployment: Deployment, loads: list[MeasuredLoad], seen: float | None
    ) -> str | None:
        """By name, where the server's side shows which it was."""
        faults = Judgement(self.window).faults if self.window and self.window.samples else []
        if named := next(filter(None, (each.assessment.allows for each in faults)), None):
            return named
        if seen:
            return f"some limit lets only about {counted(seen, 'request')} run"
        if any((load.demand.clients or 0) > deployment.max_batch_size for load in loads):
            return f"the batch limit lets only {counted(deployment.max_batch_size, 'request')} run"
        return None
