"""Plan each level of a sweep, and have a driver run it."""

import math
from pathlib import Path

from msgspec import structs

from batchscope.analysis.stats.audit import wants_processes
from batchscope.analysis.stats.curve import highest, load_of
from batchscope.analysis.stats.tally import Tally
from batchscope.errors import BatchscopeError
from batchscope.loadgen.drivers.processes import ProcessDriver
from batchscope.loadgen.drivers.progress import Driver
from batchscope.records.choices import Device, DriverKind
from batchscope.records.load import Level, Plan, RequestRecord
from batchscope.records.settings import Scenario
from batchscope.terminal import notify
from batchscope.workflows.outcome import OnEarlyEnd, Sweep, claim_folder, conclude
from batchscope.workflows.plans import (
    LEAST_GAP_S,
    ROUNDS_AT_LEAST,
    confirming_plan,
    longer_plan,
    next_value,
    opening_plan,
    plan_level,
    repeating_plan,
)
from batchscope.workflows.progress import progress_bar
from batchscope.workflows.resume import refuse_if_changed
from batchscope.workflows.sameness import Timing
from batchscope.workflows.session import Session, open_session, outage_error

_USUAL_LEVELS = (1, 50, 100)
_OPEN_LOOP_WARMUP = 4
_CHECKS, _PROBES = 2, 3
_BEFORE_DRAIN = 2 / 3  # of a check's requests. The others run beside fewer than they did in the level
_RAMP_SHARE = 0.05  # of a level's time, and the drain takes as much


def sweep(
    scenario: Scenario,
    out: Path | None,
    *,
    resume: bool = False,
    on_early_end: OnEarlyEnd | None = None,
    is_trial: bool = False,
) -> Sweep:
    with claim_folder(out, resume=resume, on_early_end=on_early_end, is_trial=is_trial) as run:
        if next_value(scenario.load, done := run.read_levels()) is None and done:
            notify(f"{run.path} has all its levels already.")
        elif scenario.load.driver is DriverKind.LOCUST:
            from batchscope.workflows.locust_launch import run_with_locust

            run_with_locust(scenario, run)
        else:
            with (
                open_session(scenario, run) as session,
                ProcessDriver(session.setup, session.requester) as driver,
            ):
                Levels(session, driver).run()
        return conclude(run)


class Levels:
    def __init__(self, session: Session, driver: Driver) -> None:
        load = session.load
        if not (load.concurrency or load.rate or load.speedup):
            if session.requester.workload.is_trace:
                load = structs.replace(load, speedup=(1,))
            else:
                load = structs.replace(load, concurrency=(1,) if load.search else _USUAL_LEVELS)
            session.store_levels(load)  # so that the folder shows whether the sweep was finished
        self._session, self._driver, self._load = session, driver, load
        self._added_tokens = 0
        self._service_s: float | None = None  # of a request that waits for no other
        for level in session.levels:
            self._learn(level)

    def run(self) -> None:
        if self._session.levels and self._load.url:  # an engine of our own starts from the stored settings
            self._check_unchanged()
        self._session.begin()
        while value := next_value(self._load, self._session.levels):
            self._learn(self._measure(self._prepared(self._plan(value))))
        self._session.check_hangs()

    def _plan(self, value: float) -> Plan:
        info, load = self._session.setup.target.engine_info, self._load
        on_cpu = info is not None and info.device is Device.CPU
        plan = plan_level(load, len(self._session.levels), value, replays=bool(load.speedup), on_cpu=on_cpu)
        if load.search and (earlier := [x for x in self._session.levels if load_of(x).amount == value]):
            plan = confirming_plan(load, plan, earlier[-1])
        return structs.replace(plan, first_row=sum(level.sent for level in self._session.levels))

    def _prepared(self, plan: Plan) -> Plan:
        self._warm_up(plan)
        return structs.replace(plan, stagger_s=self._stagger_s(plan), added_tokens=self._added_tokens)

    def _check_unchanged(self) -> None:
        """Sends the start of the highest finished level again. One slow try may be a cold server's."""
        session, done = self._session, self._session.levels
        level = highest([x for x in done if x.valid] or done)
        index, load = done.index(level), load_of(level)
        plan = repeating_plan(level, first_row=sum(each.sent for each in done[:index]))
        notify(f"Checking that the server has not changed, at {load}.")
        for attempt in range(1, 1 + _CHECKS):
            # A level of its own, so that a dataset's prompts are new again.
            records, tally = self._send_unmeasured(
                self._prepared(structs.replace(plan, level=-attempt)), "checking"
            )
            refuse_if_changed(session.run.path, session.describe_changed_setting())
            count = max(1, int(_BEFORE_DRAIN * tally.completed))
            stored = (record for record in session.run.iter_requests() if record.level == index)
            if not (
                change := Timing.of_first(count, stored).describe_change(Timing.of_first(count, records))
            ):
                return
        refuse_if_changed(session.run.path, f"the server has changed: at {load}, {change}")

    def _send_unmeasured(self, plan: Plan, doing: str) -> tuple[list[RequestRecord], Tally]:
        records, tally = list[RequestRecord](), Tally()
        self._session.doing = f"{self._session.label(plan)}, {doing}"
        with progress_bar(self._session.doing, plan.requests or math.inf) as advance:

            def on_record(record: RequestRecord) -> None:
                records.append(record)
                tally.add(record)
                advance()

            audit = self._driver.run(plan, on_record)
        self._session.check_server(tally, audit)
        return records, tally

    def _stagger_s(self, plan: Plan) -> float:
        """Equal requests that start together also end together, and queue in the client and the server."""
        if self._load.stagger_s is not None or not plan.concurrency:
            return self._load.stagger_s or 0.0
        service_s = self._service_s or 0.0
        level_s = min(
            plan.duration_s or math.inf,
            service_s * plan.requests / plan.concurrency if plan.requests else math.inf,
        )
        least_s = LEAST_GAP_S * plan.concurrency
        if think_s := self._session.requester.workload.usual_pause_s:
            return max(least_s, min(service_s + think_s, (plan.duration_s or math.inf) / ROUNDS_AT_LEAST))
        return min(max(least_s, _RAMP_SHARE * level_s), service_s or least_s)

    def _warm_up(self, plan: Plan) -> None:
        """Short requests, which also show how long a request takes and what the server adds to a prompt."""
        clients = plan.concurrency or _OPEN_LOOP_WARMUP
        requests = clients if self._load.warmup is None else self._load.warmup
        if not requests:
            return
        warmup = Plan(
            level=plan.level,
            concurrency=min(clients, requests),
            requests=requests,
            stagger_s=LEAST_GAP_S * min(clients, requests),
            is_warmup=True,
            added_tokens=self._added_tokens,
        )
        records, tally = self._send_unmeasured(warmup, "warming up")
        for record in records:
            self._time(record)
        if tally.completed:
            self._added_tokens += round((tally.input_tokens - tally.asked_input_tokens) / tally.completed)

    def _time(self, record: RequestRecord) -> None:
        if not self._session.levels and (gap_ms := record.mean_itl_ms):
            decode_ms = gap_ms * self._session.requester.workload.mean_output_tokens
            self._service_s = min((record.chunks_ms[0] + decode_ms) / 1e3, self._service_s or math.inf)

    def _measure(self, plan: Plan) -> Level:
        session, tally = self._session, Tally()
        if opening := opening_plan(self._load, plan, session.requester.workload, self._service_s or 0):
            self._send_unmeasured(opening, "opening the conversations")
        from_byte = session.run.requests_bytes
        label = session.label(plan) + (f", for {plan.duration_s:g} s" if plan.duration_s else "")
        session.start_measuring(label)
        with progress_bar(label, plan.requests or math.inf) as advance:

            def on_record(record: RequestRecord) -> None:
                session.keep(record)
                tally.add(record)
                advance()

            audit = self._driver.run(plan, on_record)
        session.check_server(tally, audit)
        if audit.hung or tally.outage > 1:
            self._check_alive(plan, tally)
        level = session.summarize(plan, tally, audit, from_byte)
        if wants_processes(level, self._load.max_connections) and (processes := self._driver.spread()):
            notify(f"{label}: the generator fell behind. Again, from {processes:,} processes.")
            session.run.set_unfinished_aside()
            return self._measure(self._prepared(plan))
        if longer := longer_plan(self._load, plan, level, tally):
            notify(f"{label}: not steady after {level.sent:,} requests. Again, with {longer.requests:,}.")
            session.run.set_unfinished_aside()
            return self._measure(longer)
        session.finish_level(plan, level, tally)
        return level

    def _check_alive(self, plan: Plan, tally: Tally) -> None:
        """A level may run out of requests or of time just after its server has stopped."""
        probe = Plan(level=plan.level, concurrency=_PROBES, requests=_PROBES, is_warmup=True)
        try:
            self._send_unmeasured(probe, "checking")
        except BatchscopeError as cause:
            raise outage_error(tally) from cause

    def _learn(self, level: Level) -> None:
        if level.latency_ms.mean:
            queued_ms = (level.ttft_ms.mean or 0) - (level.least_ttft_ms or 0)
            self._service_s = (level.latency_ms.mean - queued_ms) / 1e3
