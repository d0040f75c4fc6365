"""Load a server at each level, store what was measured, and diagnose it."""

import contextlib
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import msgspec

from batchscope.analysis.levels import summarize_level
from batchscope.engine.limits import Limits, RequestRefused
from batchscope.engine.server.spawn import spawn_server
from batchscope.errors import InputError, ServerError
from batchscope.loadgen.driver import ClosedLoop, open_session
from batchscope.loadgen.prompts import Prompts
from batchscope.loadgen.target import Target, discover
from batchscope.records.choices import Device
from batchscope.records.load import Failure, Level, RequestRecord
from batchscope.records.run_folder import FORMAT_VERSION, Manifest, RunFolder
from batchscope.records.settings import LoadSettings, Scenario
from batchscope.runtime import run_network_loop
from batchscope.terminal import notify
from batchscope.workflows.analyze import Analysis, analyze
from batchscope.workflows.environment import describe_environment
from batchscope.workflows.progress import progress_bar

_WARMUP_OUTPUT_TOKENS = 4


@dataclass(frozen=True)
class _Workload:
    isl: int
    osl: int
    requests_per_client: int
    least_requests: int


_DEFAULT_WORKLOAD = _Workload(isl=128, osl=128, requests_per_client=3, least_requests=8)
_CPU_WORKLOAD = _Workload(isl=32, osl=32, requests_per_client=2, least_requests=4)


@dataclass(frozen=True)
class Sweep:
    folder: Path
    caption: str
    analysis: Analysis


def sweep(scenario: Scenario, out: Path | None) -> Sweep:
    run = RunFolder.create(out)
    try:
        caption = run_network_loop(_measure(scenario, run))
    except BaseException:
        run.discard_if_unused()
        if run.exists():
            notify(f"The requests so far are in {run.path}. Levels finished: {len(run.read_levels())}.")
        raise
    # matplotlib is slow to load, so it must not come before the first request.
    from batchscope.analysis.plot import plot_sweep

    analysis = analyze([run.path])
    run.write_findings(analysis.findings)
    plot_sweep(analysis.levels or [], analysis.findings[0], caption, run.plot_path)
    return Sweep(run.path, caption, analysis)


async def _measure(scenario: Scenario, run: RunFolder) -> str:
    """Gives a line that says what was measured."""
    asked = scenario.load
    async with contextlib.AsyncExitStack() as stack:
        url = asked.url or await stack.enter_async_context(spawn_server(scenario.engine, run.iterations_path))
        session = await stack.enter_async_context(open_session(asked.timeout_s))
        target = await discover(session, url, asked.protocol, asked.model)
        runner = _LevelRunner(session, target, asked, run)
        info = target.engine_info
        run.write_manifest(
            Manifest(
                format_version=FORMAT_VERSION,
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                description=scenario.description,
                simulated=runner.simulated,
                load=msgspec.structs.replace(
                    asked, protocol=target.protocol, model=target.model, isl=runner.isl, osl=runner.osl
                ),
                engine=None if asked.url else scenario.engine,
                engine_info=info,
                environment=describe_environment(),
            )
        )
        place = f"on {info.device_name}" if info else f"at {target.base_url}"
        caption = (
            f"{target.model} {place}, {runner.isl:,} tokens in and {runner.osl:,} out, {target.protocol}"
        )
        notify(f"Sweeping {caption}.")
        for index, concurrency in enumerate(asked.concurrency):
            await runner.run_level(index, concurrency)
    return caption


class _LevelRunner:
    def __init__(
        self, session: aiohttp.ClientSession, target: Target, load: LoadSettings, run: RunFolder
    ) -> None:
        info = target.engine_info
        self._defaults = _CPU_WORKLOAD if info and info.device is Device.CPU else _DEFAULT_WORKLOAD
        self.isl, self.osl = load.isl or self._defaults.isl, load.osl or self._defaults.osl
        if info:  # the warm-up's refusal would give its own lengths, not the user's
            try:
                Limits.of(info).check(self.isl, self.osl)
            except RequestRefused as error:
                raise InputError(
                    f"The engine cannot serve --isl {self.isl} --osl {self.osl}. {error}"
                ) from error
        self.simulated = bool(info and info.simulated)
        self._session, self._target, self._load, self._run = session, target, load, run
        self._prompts = Prompts(self.isl, load.seed, target.prompt_vocab_size)
        self._loop = ClosedLoop(session, target, self._prompts)

    async def run_level(self, index: int, concurrency: int) -> None:
        requests = self._requests_for(concurrency)
        label = f"concurrency {concurrency:,}" + (" (simulated)" if self.simulated else "")
        await self._warm_up(index, concurrency, label)
        duration_s = self._load.duration_s
        with progress_bar(f"{label}, for {duration_s:g} s" if duration_s else label, requests) as advance:

            def on_record(record: RequestRecord) -> None:
                self._run.append_request(record)
                advance()

            records = await self._loop.run(
                level=index,
                concurrency=concurrency,
                max_tokens=self.osl,
                requests=requests,
                duration_s=duration_s or math.inf,
                on_record=on_record,
            )
        await self._check_server(records)
        level = summarize_level(records, concurrency, simulated=self.simulated)
        self._run.append_level(level)
        self._report(level, records, label)

    def _requests_for(self, concurrency: int) -> float:
        asked, defaults = self._load.requests, self._defaults
        if asked is None:
            by_default = max(defaults.least_requests, defaults.requests_per_client * concurrency)
            return math.inf if self._load.duration_s else by_default
        if asked < concurrency:
            notify(f"{asked:,} requests cannot occupy {concurrency:,} clients: sending {concurrency:,}.")
        return max(asked, concurrency)

    async def _warm_up(self, index: int, concurrency: int, label: str) -> None:
        """Short requests that open the connections, and show how many tokens the server adds to a prompt."""
        requests = concurrency if self._load.warmup is None else self._load.warmup
        if not requests:
            return
        with progress_bar(f"{label}, warming up", requests) as advance:
            records = await self._loop.run(
                level=index,
                concurrency=concurrency,
                max_tokens=min(self.osl, _WARMUP_OUTPUT_TOKENS),
                requests=requests,
                on_record=lambda _: advance(),
            )
        await self._check_server(records)
        if counts := sorted(record.input_tokens for record in records if record.input_tokens):
            self._prompts.length = max(1, self._prompts.length + self.isl - counts[len(counts) // 2])

    async def _check_server(self, records: list[RequestRecord]) -> None:
        failed = [record for record in records if record.failure]
        if not failed:
            return
        if len(failed) == len(records):
            kind = InputError if failed[0].failure is Failure.REFUSED else ServerError
            raise kind(f"Every request failed. The first: {failed[0].error}")
        try:
            await discover(self._session, self._target.base_url, self._target.protocol, self._target.model)
        except ServerError as error:
            raise ServerError(f"The server went away in mid-level: {failed[0].error}") from error

    def _report(self, level: Level, records: list[RequestRecord], label: str) -> None:
        estimated = " (estimated)" if level.output_tokens_estimated else ""
        notify(f"{label}: {level.output_tokens_per_s:,.1f} output tokens/s{estimated}")
        if level.failed:
            notify(f"  {level.failed:,} failed. The first: {next(r.error for r in records if r.failure)}")
        if level.mean_input_tokens is not None and round(level.mean_input_tokens) != self.isl:
            notify(f"  The server counted {level.mean_input_tokens:,.1f} tokens a prompt, not {self.isl:,}.")
        if level.output_tokens != level.completed * self.osl:
            notify(
                f"  Replies averaged {level.output_tokens / level.completed:,.1f} tokens, not {self.osl:,}."
            )
