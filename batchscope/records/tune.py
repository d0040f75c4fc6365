"""What `diagnose tune` tries, what each trial gave, and the folder that keeps them."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from msgspec import Struct, field, structs

from batchscope.errors import InputError, refuse_newer_format
from batchscope.records import stored
from batchscope.records.choices import Policy
from batchscope.records.finding import Cause, Finding
from batchscope.records.iteration import EngineInfo
from batchscope.records.load import Level, Stats
from batchscope.records.settings import Count, EngineSettings, LoadSettings

TUNE_VERSION = 1


Value = int | float | str


class Tuned(Struct, frozen=True, kw_only=True):
    """One trial's settings. Of a user's server, those that the launch command does not set are None."""

    max_num_tokens: int | None = None
    max_batch_size: int | None = None
    max_kv_tokens: int | None = None
    kv_fraction: float | None = None
    policy: Policy | None = None
    values: dict[str, Value] = {}  # of the launch command's other places

    def __hash__(self) -> int:
        return hash(frozenset(self.given.items()))

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        values = {name: value for name, value in given.items() if name not in KNOBS}
        return cls(**{name: given[name] for name in KNOBS if name in given}, values=values)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name in KNOBS if (value := getattr(self, name)) is not None} | self.values


KNOBS = Tuned.__struct_fields__[:-1]  # which every server has
Grid = dict[str, list[Any]]  # the values to try, by knob


class Outcome(StrEnum):
    RAN = "ran"
    DOES_NOT_FIT = "does_not_fit"
    REFUSED = "refused"  # every request
    FAILED = "failed"  # the server did not start, or died


def as_trials_compare(level: Level) -> Level:
    """An open loop's window depends on its latencies, and so holds other arrivals in each trial."""
    if not (level.rate or level.speedup) or level.overloaded or level.overall_output_tokens_per_s is None:
        return level
    served = level.rate and level.steady and round(level.rate * level.output_tokens / level.sent, 3)
    rate = served or level.overall_output_tokens_per_s
    return structs.replace(level, output_tokens_per_s=rate, output_tokens_per_s_ci95=None)


class Trial(Level, frozen=True, kw_only=True):
    concurrency: Count  # 0 in an open loop that did not run
    settings: Tuned
    outcome: Outcome = Outcome.RAN
    error: str | None = None
    limit: Cause | None = None
    finding: Finding | None = None
    engine: EngineInfo | None = None
    output_tokens_per_s_range: tuple[float, float] | None = None  # where the profile is an estimate
    folder: str | None = None  # of a launched server's log and run, within the tune's folder

    @classmethod
    def of(cls, level: Level, settings: Tuned, finding: Finding, **more: Any) -> Self:
        return cls(
            **structs.asdict(as_trials_compare(level)),
            settings=settings,
            limit=finding.cause,
            finding=finding,
            **more,
        )

    @classmethod
    def unmeasured(
        cls, settings: Tuned, outcome: Outcome, error: str, load: LoadSettings, *, simulated: bool
    ) -> Self:
        return cls(
            concurrency=load.concurrency[0] if load.concurrency else 0,
            completed=0,
            failed=0,
            failures={},
            mean_input_tokens=None,
            output_tokens=0,
            output_tokens_estimated=False,
            output_tokens_per_s=0.0,
            effective_batch=0.0,
            ttft_ms=Stats(),
            itl_ms=Stats(),
            latency_ms=Stats(),
            start_s=0.0,
            full_load_end_s=0.0,
            end_s=0.0,
            simulated=simulated,
            settings=settings,
            outcome=outcome,
            error=error,
        )

    @property
    def is_final(self) -> bool:
        """A server that failed or refused may do better another time, or with another key."""
        return self.outcome in (Outcome.RAN, Outcome.DOES_NOT_FIT)

    @property
    def kv_tokens(self) -> int | None:
        return self.engine.memory.kv_blocks * self.engine.tokens_per_block if self.engine else None


class Verified(Struct, frozen=True, kw_only=True):
    settings: Tuned
    predicted: Trial
    measured: Trial
    throughput_error: float | None  # of the prediction, as a share of what was measured


class KnobEffect(Struct, frozen=True, kw_only=True):
    knob: str
    is_limit: bool  # whether throughput changes with it
    summary: str


class TuneResult(Struct, frozen=True, kw_only=True):
    grid: Grid
    trials: list[Trial]
    recommended: Tuned | None
    reason: str
    knobs: list[KnobEffect]
    config: dict[str, list[str]]  # the recommendation in each server's terms
    verified: list[Verified]
    caption: str
    simulated: bool
    estimated: bool


class TuneManifest(stored.Versioned, frozen=True, kw_only=True):
    created: str
    fingerprint: str  # of all that a trial's result depends on, other than its own settings
    load: LoadSettings
    engine: EngineSettings | None  # None when the server was the user's
    environment: dict[str, str]
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each, and of the files that they name


Differs = Callable[[TuneManifest], str | None]  # how a stored tune differs from the one that is asked for


class TuneFolder:
    def __init__(self, path: Path, is_new: bool = False) -> None:
        self.path, self._is_new = path, is_new
        self.plot_path = path / "tune.png"
        self.trials_path = path / "trials.jsonl"
        self.verified_path = path / "verified.jsonl"
        self._manifest_path = path / "tune.json"
        self._result_path = path / "result.json"

    @classmethod
    def open(cls, path: Path | None, differs: Differs) -> Self:
        """That of the same tune, to go on with it; or a new one. With no path, only an unfinished one."""
        if path is None:
            earlier = (cls(found.parent) for found in sorted(stored.RUNS.glob("*/tune.json"), reverse=True))
            if unfinished := next((each for each in earlier if each._is_unfinished(differs)), None):
                return unfinished
        elif (folder := cls(path)).exists():
            return folder
        return cls(*stored.make_folder(path))

    def begin(self, manifest: TuneManifest, differs: Differs) -> None:
        """Under the folder's lock. A tune that learnt nothing gives way to one with corrected flags."""
        difference = differs(self.read_manifest()) if self.exists() else None
        if self.exists() and not difference:
            return
        if any(trial.is_final for trial in self.read_trials()):
            raise InputError(f"{self.path} holds another tune: {difference}. Give a new --out.")
        self.drop_result()
        self.trials_path.unlink(missing_ok=True)
        stored.write_json(self._manifest_path, manifest)

    def exists(self) -> bool:
        return self._manifest_path.is_file()

    def discard_if_unused(self) -> None:
        """A tune that kept nothing must not block the same --out for corrected flags."""
        if list(self.path.iterdir()) == [self._manifest_path]:
            self._manifest_path.unlink()
            if self._is_new:
                self.path.rmdir()

    def read_manifest(self) -> TuneManifest:
        version = stored.read_json(self._manifest_path, stored.Versioned).format_version
        refuse_newer_format(self.path, version, TUNE_VERSION)
        return stored.read_json(self._manifest_path, TuneManifest)

    def read_trials(self) -> list[Trial]:
        """Of two with the same settings, the later stands."""
        return list({t.settings: t for t in stored.read_lines(self.trials_path, Trial)}.values())

    def read_result(self) -> TuneResult:
        """Of an unfinished tune, its trials so far, with no conclusion."""
        self.read_manifest()  # refuses a format that is newer than ours
        if self._result_path.exists():
            return stored.read_json(self._result_path, TuneResult)
        advice = "Run its command again, and it goes on."
        if not (trials := self.read_trials()):
            raise InputError(f"The tune in {self.path} has no finished trial. {advice}")
        given = {
            knob: list(dict.fromkeys(trial.settings.given[knob] for trial in trials))
            for knob in trials[0].settings.given
        }
        return TuneResult(
            grid={knob: each for knob, each in given.items() if len(each) > 1} or given,
            trials=trials,
            recommended=None,
            reason=f"The tune is unfinished. {advice}",
            knobs=[],
            config={},
            verified=[],
            caption="An unfinished tune",
            simulated=any(trial.simulated for trial in trials),
            estimated=any(trial.output_tokens_per_s_range for trial in trials),
        )

    def drop_result(self) -> None:
        """It follows from the trials, and would hide new ones."""
        for path in (self._result_path, self.plot_path):
            path.unlink(missing_ok=True)

    def write_result(self, result: TuneResult) -> None:
        stored.write_json(self._result_path, result)

    def _is_unfinished(self, differs: Differs) -> bool:
        try:
            return not self._result_path.exists() and not differs(self.read_manifest())
        except (InputError, OSError):  # somebody else's, so no obstacle to a new one
            return False
