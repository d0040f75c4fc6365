"""Trials on the built-in engine, simulated or real, whose model is loaded once."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import msgspec
from msgspec import structs

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.input_file import parse_lines
from batchscope.analysis.stats.levels import summarize_level
from batchscope.analysis.stats.tally import Tally
from batchscope.engine.build import LoadedModel
from batchscope.engine.clock import VirtualClock
from batchscope.engine.core import EngineCore
from batchscope.engine.scheduling.request import Request
from batchscope.engine.text.tokenizer import tokenizer_for
from batchscope.errors import DoesNotFit
from batchscope.loadgen.target import Target
from batchscope.loadgen.workloads.rows import CHARACTERS_PER_TOKEN, Dataset
from batchscope.loadgen.workloads.workload import Workload
from batchscope.records.choices import Device, WireProtocol
from batchscope.records.finding import Finding
from batchscope.records.iteration import ITERATION_LOG_VERSION, EngineInfo, Iteration, IterationLogHeader
from batchscope.records.load import Audit, Level, Plan, RequestRecord
from batchscope.records.server_log import ServerKind
from batchscope.records.settings import EngineSettings, LoadSettings
from batchscope.records.tune import Outcome, Trial, Tuned, as_trials_compare
from batchscope.runtime import old_objects_frozen
from batchscope.workflows.in_process import InProcessLoad, InProcessTalks
from batchscope.workflows.plans import longer_plan, opening_plan, plan_level
from batchscope.workflows.progress import progress_bar
from batchscope.workflows.tuning.request import with_rounds

_SOURCE = "the trial's steps"
_BURST_STEPS = 64  # consecutive steps are kept together, since causes compare neighbours
_MOST_STEPS = 64 * _BURST_STEPS


class EngineTrials:
    def __init__(
        self, model: LoadedModel, engine: EngineSettings, load: LoadSettings, dataset: Dataset | None
    ) -> None:
        """`load` has one level."""
        self.model, self._engine, self._load, self._dataset = model, engine, load, dataset
        (value,) = load.concurrency or load.rate or load.speedup or ()
        load = load if model.is_cpu else with_rounds(load)
        plan = plan_level(load, 0, value, replays=bool(load.speedup), on_cpu=model.is_cpu)
        self._plan = structs.replace(plan, stagger_s=load.stagger_s or 0.0)
        self._slo = load.objective
        self._tokenizer = tokenizer_for(model.checkpoint.folder, model.checkpoint.config.vocab_size)

    def run(self, settings: Tuned) -> Trial:
        trial, longer = self._run(settings, self._plan)
        while longer:
            trial, longer = self._run(settings, longer)
        return trial

    def repeat(self, earlier: Trial) -> Trial:
        return self._run(earlier.settings, structs.replace(self._plan, requests=earlier.sent))[0]

    def _run(self, settings: Tuned, plan: Plan) -> tuple[Trial, Plan | None]:
        """With the plan to run next, if this one did not settle."""
        load, simulated = self._load, self.model.device is Device.SIM
        # Always from the same moment: rounding could else put an arrival on either side of a step's end.
        clock = VirtualClock() if simulated else None
        try:
            core = self.model.build(structs.replace(self._engine, **settings.given), clock)
        except DoesNotFit as error:
            return Trial.unmeasured(
                settings, Outcome.DOES_NOT_FIT, str(error), load, simulated=simulated
            ), None
        workload, tally = self._workload(core.info), Tally()
        light_steps = self._warm_up(core, workload)
        least_step_ms = min((step.step_ms for step in light_steps), default=0)
        self._open_conversations(core, workload, plan, workload.mean_output_tokens * least_step_ms / 1e3)
        total = plan.requests or (workload.dataset.num_requests if load.speedup else math.inf)
        with progress_bar("requests", total) as advance, old_objects_frozen():
            run = self._offer(core, workload, plan, advance)
            steps, thinning = _thinned(run.steps())
        for record in _records(run, plan, every_token=False):
            tally.add(record)
        refusal = tally.first_failed.error if tally.first_failed else None
        if not tally.completed:
            trial = Trial.unmeasured(settings, Outcome.REFUSED, refusal or "", load, simulated=simulated)
            return structs.replace(
                trial, failed=tally.count, failures=dict(tally.failures), engine=core.info
            ), None
        audit = Audit(connection_limit=load.max_connections if run.lacked_connections else None)
        level = summarize_level(plan, tally, _records(run, plan), audit, self._slo, simulated=simulated)
        finding = _diagnose(core.info, light_steps + steps, thinning, level)
        more = {"error": refusal, "engine": core.info, "output_tokens_per_s_range": self._range(level, tally)}
        return Trial.of(level, settings, finding, **more), longer_plan(load, plan, level, tally)

    def _workload(self, info: EngineInfo) -> Workload:
        # A simulated CPU gets the short requests that a real one does.
        info = structs.replace(info, device=Device.CPU) if self.model.is_cpu else info
        target = Target(
            base_url="", protocol=WireProtocol.OPENAI_COMPLETIONS, model=info.model, engine_info=info
        )
        return Workload(self._load, target, self._load.seed or 0, dataset=self._dataset, encode=self._encode)

    def _offer(
        self, core: EngineCore, workload: Workload, plan: Plan, on_finished: Callable[[], None]
    ) -> InProcessLoad:
        clients, crowd = plan.concurrency or 0, workload.clients(plan)
        most = plan.requests and max(clients, plan.requests)
        common: dict[str, Any] = {
            "clients": clients,
            "times_s": () if clients else workload.arrivals_s(plan),
            "stagger_s": plan.stagger_s,
            "duration_s": plan.duration_s or math.inf,
            "connections": self._load.max_connections or math.inf,
            "checks_token_ids": any(isinstance(row.prompt, list) for row in workload.rows),
            "on_finished": on_finished,
        }
        if crowd.has_turns or (clients and crowd.pauses):
            return InProcessTalks(core, crowd=crowd, most_requests=most or math.inf, **common)
        jobs = (conversation.job() for conversation in itertools.islice(crowd.conversations, most))
        requests = (Request(0, cast(list[int], job.prompt), job.max_tokens) for job in jobs)
        # A real engine would stand still while prompts are made, so those that can be are made ahead.
        ahead = 0 if core.info.simulated or not clients else plan.requests or clients
        return InProcessLoad(
            core, itertools.chain(list(itertools.islice(requests, ahead)), requests), **common
        )

    def _encode(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text)
        if self.model.checkpoint.folder:
            return tokens
        # With no vocabulary a word is a token, which would make text a quarter too short.
        return list(
            itertools.islice(itertools.cycle(tokens or [0]), max(1, len(text) // CHARACTERS_PER_TOKEN))
        )

    def _open_conversations(self, core: EngineCore, workload: Workload, plan: Plan, service_s: float) -> None:
        if opening := opening_plan(self._load, plan, workload, service_s):
            deque(self._offer(core, workload, opening, lambda: None).steps(), 0)
            core.clock.sleep_until(core.clock.now_s() + 1e-3)

    def _warm_up(self, core: EngineCore, workload: Workload) -> list[Iteration]:
        """One request at a time, whose steps also show the diagnosis what a light step takes."""
        if self._load.warmup == 0:
            return []
        plan = Plan(level=0, concurrency=1, requests=self._load.warmup or 1, is_warmup=True)
        steps, _ = _thinned(self._offer(core, workload, plan, lambda: None).steps())
        core.scheduler.pool.forget()
        core.clock.sleep_until(core.clock.now_s() + 1e-3)  # so that no step of it counts as the level's
        return steps

    def _range(self, level: Level, tally: Tally) -> tuple[float, float] | None:
        """Throughput follows step times in proportion, until it meets what an open loop offers."""
        if self.model.simulated is None or (factor := self.model.simulated.uncertainty) == 1:
            return None
        rate, most = as_trials_compare(level).output_tokens_per_s, math.inf
        if not self._plan.concurrency:
            starts_s = tally.columns().start_s
            most = max(rate, level.output_tokens / max(float(starts_s.max() - starts_s.min()), 1e-9))
        return round(rate / factor, 1), round(min(rate * factor, most), 1)


def _thinned(steps: Iterable[Iteration]) -> tuple[list[Iteration], int]:
    """With how many steps each kept one stands for."""
    kept, thinning = [], 1
    for number, step in enumerate(steps):
        if not number // _BURST_STEPS % thinning:
            kept.append(step)
        if len(kept) >= _MOST_STEPS:
            kept = [each for index, each in enumerate(kept) if not index // _BURST_STEPS % 2]
            thinning *= 2
    return kept, thinning


def _records(run: InProcessLoad, plan: Plan, *, every_token: bool = True) -> Iterator[RequestRecord]:
    return (
        each.record(plan.level, every_token=every_token, is_delayed=run.lacked_connections)
        for each in run.sent
    )


def _diagnose(info: EngineInfo, steps: list[Iteration], thinning: int, level: Level) -> Finding:
    """Through the log's reader, so that the diagnosis sees what it would in a sweep."""
    header = IterationLogHeader(batchscope_iteration_log=ITERATION_LOG_VERSION, engine=info)
    logs = parse_lines((msgspec.json.encode(record).decode() for record in (header, *steps)), _SOURCE).logs
    for log in logs:
        log.thinning *= thinning
        for name, origin in log.settings.origins.items():
            log.settings.origins[name] = structs.replace(origin, place="this trial", remark="in")
    finding = diagnose(Evidence(logs, [level], server=ServerKind.BATCHSCOPE))[0]
    return structs.replace(finding, at=None)
