"""A sweep's surroundings, whatever drives its load: the run folder, the server, and what is seen of it."""

import contextlib
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from msgspec import structs

from batchscope.analysis.report import settings
from batchscope.analysis.stats.audit import is_distorted
from batchscope.analysis.stats.levels import summarize_level
from batchscope.analysis.stats.tally import Tally
from batchscope.engine.scheduling.limits import Limits, RequestRefused
from batchscope.engine.server.spawn import spawn_server
from batchscope.errors import InputError, ServerError
from batchscope.loadgen.address import HOW_TO_PASS_A_KEY, variables_of
from batchscope.loadgen.drivers.requester import Requester, Setup
from batchscope.loadgen.secrecy import without_secrets
from batchscope.loadgen.target import NO_REDIRECTS, discover, split_url
from batchscope.loadgen.workloads.datasets import read_dataset
from batchscope.records.choices import WireProtocol
from batchscope.records.load import Audit, Failure, Level, Plan, RequestRecord
from batchscope.records.run_folder import FORMAT_VERSION, Manifest, RunFolder
from batchscope.records.settings import LoadSettings, Scenario
from batchscope.runtime import now_s
from batchscope.terminal import notify
from batchscope.workflows.environment import describe_environment
from batchscope.workflows.live_figures import LiveFigures
from batchscope.workflows.resume import fingerprints_of, resumed_manifest
from batchscope.workflows.sameness import describe_difference
from batchscope.workflows.search import describe_load
from batchscope.workflows.server_watch import ServerWatch

_OPTIONAL_FIELDS = ("ignore_eos", "stream_options", "temperature")
_SAME_LENGTH = 0.01


class AllRefused(InputError):
    """The server is up, and will take none of these requests."""


def outage_error(tally: Tally) -> ServerError:
    assert tally.last_failed
    return ServerError(
        f"The server stopped serving in mid-level. The last failure: {tally.last_failed.error}"
    )


def hang_error(requests: int) -> ServerError:
    return ServerError(
        f"The server hung: {requests:,} of the requests timed out while no client got a token."
    )


@contextlib.contextmanager
def open_session(scenario: Scenario, run: RunFolder) -> Iterator["Session"]:
    """A folder that holds a run already is resumed."""
    with contextlib.ExitStack() as stack:
        session = Session(stack, scenario, run)
        try:
            yield session
        finally:  # how a server ended is what its last metrics and lines show
            with contextlib.suppress(OSError):
                session.store_server_side()
        session.watch.warn_of_silence()


class Session:
    def __init__(self, stack: contextlib.ExitStack, scenario: Scenario, run: RunFolder) -> None:
        self.run, self.load = run, scenario.load
        load, self._slo = self.load, self.load.objective
        self.doing = "starting"
        self.live: LiveFigures | None = None  # set by whoever shows them, as they cost the load some time
        self.levels = run.read_levels()  # that are finished
        if load.url:
            self._url = load.url
            if variables := variables_of(load):
                notify(f"Sending the variable {' and '.join(variables)} to the server.")
        else:
            engine = stack.enter_context(
                spawn_server(
                    scenario.engine, run.iterations_path, grpc=load.protocol is WireProtocol.TRITON_GRPC
                )
            )
            self._url = engine.grpc_url or engine.url
        target = discover(self._url, load)
        earlier = run.read_manifest() if run.exists() else None
        dataset = read_dataset(Path(load.dataset)) if load.dataset else None
        is_unstated = not (load.protocol or split_url(self._url)[1])
        if (
            dataset
            and dataset.needs_chat
            and is_unstated
            and target.protocol is WireProtocol.OPENAI_COMPLETIONS
        ):
            target = structs.replace(target, protocol=WireProtocol.OPENAI_CHAT)
        # A sweep must not find another's prompts in a cache, unless the user asks for that.
        self.setup = Setup(load, target, (load.seed or 0) if load.reuse_prompts else secrets.randbits(48))
        self.requester = Requester(self.setup, dataset=dataset)
        self._check_lengths()
        self.watch = ServerWatch(stack, load, target, self.requester.address)
        self._earlier_logs = run.read_server_logs()
        self._manifest = self._describe(scenario)
        if earlier:
            if target.is_locked and (earlier.server or earlier.engine_info):
                raise InputError(f"{target.base_url} now refuses our key.{self._hint('HTTP 401')}")
            self._manifest = resumed_manifest(earlier, self._manifest, run.path)
        self._has_begun, self._hung = False, 0
        if not earlier:
            self.begin()

    @property
    def caption(self) -> str:
        return self._manifest.caption

    def start_measuring(self, label: str) -> None:
        self.doing, self.live = label, self.live and LiveFigures(now_s())

    def keep(self, record: RequestRecord) -> None:
        self.run.append_request(record)
        if self.live:
            self.live.add(record)

    def begin(self) -> None:
        """Until now, a folder that is resumed has not been touched."""
        if not self._has_begun:
            self._has_begun = True
            self.run.set_unfinished_aside()
            self.run.write_manifest(self._manifest)
            at = f" from level {len(self.levels) + 1}" if self._manifest.resumed else ""
            notify(f"Sweeping {self._manifest.caption}{at}.")

    def describe_changed_setting(self) -> str | None:
        """Of those that the server states, since the run was left."""
        return describe_difference(*map(settings.of_logs, (self._earlier_logs, self.watch.logs())))

    def store_server_side(self) -> None:
        if self._has_begun and (logs := self.watch.logs()):
            self.run.write_server_logs(self._earlier_logs + logs)

    def store_levels(self, load: LoadSettings) -> None:
        stored = structs.replace(self._manifest.load, concurrency=load.concurrency, speedup=load.speedup)
        self._manifest = structs.replace(self._manifest, load=stored)
        self.run.write_manifest(self._manifest)

    def label(self, plan: Plan) -> str:
        return (
            describe_load(plan.concurrency, plan.rate, plan.speedup)
            + " (simulated)" * self.setup.target.simulated
        )

    def check_server(self, tally: Tally, audit: Audit) -> None:
        """Raises unless the level is one to keep."""
        self._hung += audit.hung
        if not tally.count:
            raise ServerError("The Locust workers were lost before any request had ended.")
        if (first := tally.first_failed) is None or (last := tally.last_failed) is None:
            return
        if not tally.completed:
            kind = AllRefused if first.failure is Failure.REFUSED else ServerError
            raise kind(f"Every request failed. The first: {first.error}{self._hint(first.error or '')}")
        target = self.setup.target
        try:
            discover(self._url, structs.replace(self.load, protocol=target.protocol, model=target.model))
        except ServerError as error:
            raise ServerError(
                f"The server went away in mid-level. {error} The first failure: {first.error}"
            ) from error
        if audit.gave_up:
            back = " It answers again, so it may have restarted." * (last.failure is Failure.CONNECTION)
            raise ServerError(
                f"The server stopped serving in mid-level.{back} The last failure: {last.error}"
            )

    def check_hangs(self) -> None:
        """At the end: a server that went on after a hang is measured to the last level, and then fails."""
        if self._hung:
            raise hang_error(self._hung)

    def summarize(
        self, plan: Plan, tally: Tally, audit: Audit, from_byte: int, *, began_idle: bool = True
    ) -> Level:
        """`from_byte` is where the level's records begin in the run folder."""
        if tally.completed and not tally.output_tokens:
            raise ServerError(
                f"All {tally.completed:,} replies were empty. The model may end each at once: try a "
                "--dataset of real prompts, or have the server ignore EOS."
            )
        records = (record for record in self.run.iter_requests(from_byte) if record.level == plan.level)
        earlier, simulated = () if began_idle else self.run.iter_requests(), self.setup.target.simulated
        return summarize_level(plan, tally, records, audit, self._slo, simulated=simulated, earlier=earlier)

    def finish_level(self, plan: Plan, level: Level, tally: Tally) -> None:
        self.run.append_level(level)
        self.levels.append(level)
        self.store_server_side()
        self._report(level, tally, self.label(plan))

    def _check_lengths(self) -> None:
        """The warm-up's refusal would give its own lengths, not the user's."""
        info, workload = self.setup.target.engine_info, self.requester.workload
        for notice in workload.dataset.notices(str(self.load.dataset), has_osl=self.load.osl is not None):
            notify(notice)
        if described := workload.describe():
            notify(f"{self.load.dataset}: {described}.")
        if self.load.speedup and not workload.is_trace:
            raise InputError("--speedup needs a --dataset in which every request has a time.")
        if self.load.session_header and (self.requester.grpc_protocol or not workload.has_turns):
            raise InputError("--session-header needs HTTP, and --turns or a --dataset of conversations.")
        context = self.setup.target.listing.get("max_model_len")
        workload.refuse_longer_than(context if isinstance(context, int) else None)
        if info and not workload.rows:
            isl, osl = (round(lengths.most or lengths.mean) for lengths in (workload.isl, workload.osl))
            try:
                Limits.of(info).check(isl, osl)
            except RequestRefused as error:
                raise AllRefused(f"The engine cannot serve --isl {isl} --osl {osl}. {error}") from error

    def _describe(self, scenario: Scenario) -> Manifest:
        load, target, workload = self.load, self.setup.target, self.requester.workload
        load = structs.replace(without_secrets(load), protocol=target.protocol, model=target.model)
        if load.dataset:
            kind = "conversations" if workload.has_turns else "requests"
            requests = f"the {len(workload.rows):,} {kind} of {Path(load.dataset).name}"
        else:
            isl, osl = load.isl or round(workload.isl.mean), load.osl or round(workload.osl.mean)
            load = structs.replace(load, isl=isl, osl=osl)
            requests = f"{load.turns} turns of " * bool(load.turns) + f"{isl} tokens in and {osl} out"
        place = f"on {target.engine_info.device_name}" if target.engine_info else f"at {target.base_url}"
        caption = f"{target.model} {place}, {requests}, {target.protocol}" + ", not streamed" * (
            not load.stream
        )
        return Manifest(
            format_version=FORMAT_VERSION,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            description=scenario.description,
            simulated=target.simulated,
            load=load,
            engine=None if load.url else scenario.engine,
            engine_info=target.engine_info,
            environment=describe_environment(),
            server=target.server,
            prompt_seed=self.setup.prompt_seed,
            caption=caption,
            fingerprints=fingerprints_of(scenario, target, workload.dataset),
        )

    def _hint(self, error: str) -> str:
        if name := next((name for name in _OPTIONAL_FIELDS if name in error), None):
            return f"""\nTo leave that field out, add --extra-body '{{"{name}": null}}'."""
        if error.startswith(("HTTP 401", "HTTP 403", "gRPC UNAUTHENTICATED")):
            return f"\n{HOW_TO_PASS_A_KEY}"
        if error.startswith("HTTP 3"):
            return f"\n{NO_REDIRECTS}"
        if error.startswith("HTTP 429"):
            return "\nThe server, or a gateway before it, limits its load. Send less, or raise that limit."
        if "chat template" in error.lower() and self.setup.target.protocol is WireProtocol.OPENAI_CHAT:
            return "\nWith --protocol openai-completions, a dataset's messages go as one text."
        if "tool-call-parser" in error:
            return "\nThe dataset has tools. To send them as text, add --protocol openai-completions."
        if error.startswith("HTTP 404"):
            only_chats = " A server that only chats needs --protocol openai-chat."
            is_plain = self.setup.target.protocol is WireProtocol.OPENAI_COMPLETIONS
            return "\nCheck --model, and the path in --url." + only_chats * is_plain
        return "\nThat model needs --no-stream." if "decoupled" in error else ""

    def _report(self, level: Level, tally: Tally, label: str) -> None:
        estimated = " (estimated)" if level.output_tokens_estimated else ""
        overloaded = ", overloaded" * level.overloaded
        notify(f"{label}: {level.output_tokens_per_s:,.1f} output tokens/s{estimated}{overloaded}")
        if level.audit and not level.valid:
            notify(f"  Invalid: {'; '.join(level.audit.problems)}.")
        elif level.audit and is_distorted(level.audit, level.ttft_ms, level.latency_ms):
            notify(f"  The generator was held up: times may be {level.audit.mean_lag_ms:,.0f} ms too long.")
        if tally.first_failed:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in level.failures.items())
            notify(f"  {level.failed:,} failed ({kinds}). The first: {tally.first_failed.error}")
        if tally.resent:
            notify(f"  {tally.resent:,} met a connection that the server was closing, and went on a new one.")
        for noun, counted, asked in (
            ("Prompts", tally.input_tokens, tally.asked_input_tokens),
            ("Replies", level.output_tokens, tally.asked_output_tokens),
        ):
            is_guess = noun == "Prompts" and (self.load.dataset or self.load.turns)
            if abs(counted - asked) > _SAME_LENGTH * asked and not is_guess:
                means = (f"{total / tally.completed:,.1f}" for total in (counted, asked))
                notify(f"  {noun} averaged {' tokens, not '.join(means)}.")
