"""Run a tune's trials, keep each as it ends, and conclude."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec import structs

from batchscope.analysis.report.tuning import describe_settings
from batchscope.analysis.tuning import choice
from batchscope.analysis.tuning.config_lines import config_lines
from batchscope.analysis.tuning.effects import knob_effects
from batchscope.engine.build import LoadedModel, choose_device
from batchscope.errors import InputError, ServerError, describe
from batchscope.loadgen.secrecy import without_secrets
from batchscope.records import stored
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from batchscope.records.tune import (
    TUNE_VERSION,
    Outcome,
    Trial,
    Tuned,
    TuneFolder,
    TuneManifest,
    TuneResult,
    Verified,
)
from batchscope.terminal import notify
from batchscope.workflows.environment import describe_environment
from batchscope.workflows.sameness import Timing, describe_difference
from batchscope.workflows.tuning.engine_trials import EngineTrials
from batchscope.workflows.tuning.launched_trials import LaunchedTrials
from batchscope.workflows.tuning.request import TuneRequest

_VERIFIED_TRIALS = 3
_CHECKS = 2


def tune(
    request: TuneRequest, out: Path | None, *, verify: bool, launch_timeout_s: float
) -> tuple[TuneResult, TuneFolder]:
    if not launch_timeout_s > 0:
        raise InputError("--launch-timeout must be above 0.")
    if verify and (request.engine is None or request.engine.device is not Device.SIM):
        raise InputError("--verify checks simulated trials on the real engine, and these trials are real.")
    model = LoadedModel(request.engine, notify) if request.engine else None
    device = model and model.simulated
    real = _real_engine(request, model) if verify and model else None
    manifest = _manifest(request, device.basis if device else model and model.checkpoint.name)
    folder = TuneFolder.open(out, partial(_difference, manifest))
    with _claiming(folder, manifest):
        runner: EngineTrials | LaunchedTrials
        if model and request.engine:
            runner = EngineTrials(model, request.engine, request.load, request.dataset)
        else:
            assert request.command
            runner = LaunchedTrials(request.command, request.load, folder.path, launch_timeout_s)
        if not (device and folder.read_manifest().fingerprints):  # those cover all of a simulated trial
            _check_unchanged(request, runner.repeat, folder)
        trials = _run_all(request, request.trials, runner.run, folder, folder.trials_path)
        verified = _verify(request, trials, real, folder) if real else []

    pick = choice.recommend([each.measured for each in verified] or trials, request.load.slo)
    shown = next(t for t in trials if t.settings == pick.trial.settings) if pick.trial else None
    engine = next((trial.engine for trial in trials if trial.engine), None)
    subject = f"{engine.model} on {engine.device_name}" if engine else "the launched server"
    result = TuneResult(
        grid=request.grid,
        trials=trials,
        recommended=pick.trial.settings if pick.trial and pick.is_recommended else None,
        reason=pick.reason + (" That is by the real engine's figures." if verified and pick.trial else ""),
        knobs=knob_effects(trials, shown, request.grid) if shown else [],
        config=config_lines(shown, list(request.grid)) if shown and pick.is_recommended else {},
        verified=verified,
        caption=f"{subject if engine or not model else model.checkpoint.name}, {request.describe_load()}",
        simulated=any(trial.simulated for trial in trials),
        estimated=bool(device and device.uncertainty > 1),
    )
    _save(result, request, folder)
    return result, folder


@contextlib.contextmanager
def _claiming(folder: TuneFolder, manifest: TuneManifest) -> Iterator[None]:
    with stored.locked(folder.path):
        folder.begin(manifest, partial(_difference, manifest))
        try:
            yield
        except BaseException:
            folder.discard_if_unused()
            if folder.trials_path.exists():
                notify(
                    f"The finished trials are in {folder.path}, which `diagnose report` opens. "
                    "The same command goes on from them."
                )
            raise


def _manifest(request: TuneRequest, subject: object) -> TuneManifest:
    return TuneManifest(
        format_version=TUNE_VERSION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        fingerprint=request.fingerprint(subject),
        fingerprints=request.fingerprints(subject),
        load=without_secrets(request.load),
        engine=request.engine,
        environment=describe_environment(),
    )


def _difference(now: TuneManifest, earlier: TuneManifest) -> str | None:
    if earlier.load.rate and not earlier.fingerprints:
        return "its open loop is from a release that did not look for overload"
    # Version 1's one digest covers the shipped profile, which is measured again as the engine changes.
    is_alike = (now.load, now.engine) == (earlier.load, earlier.engine) and not now.load.dataset
    if is_alike and not earlier.fingerprints and now.engine and now.engine.device is Device.SIM:
        return None
    unnamed = (
        "its load, engine, profile or command differs" if now.fingerprint != earlier.fingerprint else None
    )
    return describe_difference(earlier.fingerprints, now.fingerprints) or unnamed


def _check_unchanged(request: TuneRequest, repeat: Callable[[Trial], Trial], folder: TuneFolder) -> None:
    """Before new trials join stored ones, the quickest of those runs again. One slow try may be chance."""
    done = [trial for trial in folder.read_trials() if trial.is_final]
    ran = [trial for trial in done if trial.outcome is Outcome.RAN]
    if not ran or set(request.trials) <= {trial.settings for trial in done}:
        return
    earlier = max(ran, key=lambda trial: trial.output_tokens_per_s)
    at = describe_settings(
        earlier.settings, list(earlier.settings.given if request.command else request.grid)
    )
    notify(f"Checking that the server has not changed, at {at}.")
    for _ in range(_CHECKS):
        if (again := repeat(earlier)).outcome is not Outcome.RAN:
            raise ServerError(f"At {at}, which ran before: {again.error}")
        if not (change := Timing.of_level(earlier).describe_change(Timing.of_level(again))):
            return
    raise InputError(f"{folder.path} holds a tune of another server: at {at}, {change}. Give a new --out.")


def _run_all(
    request: TuneRequest, wanted: list[Tuned], run: Callable[[Tuned], Trial], folder: TuneFolder, path: Path
) -> list[Trial]:
    stored.drop_half_line(path)
    done = {t.settings: t for t in stored.read_lines(path, Trial) if t.is_final}
    if kept := sum(settings in done for settings in wanted):
        notify(f"Resuming: {path} already has {kept:,} of these {len(wanted):,} trials.")
    for number, settings in enumerate(wanted, 1):
        if settings not in done:
            notify(f"Trial {number} of {len(wanted)}: {describe_settings(settings, list(request.grid))}")
            trial = done[settings] = run(settings)
            folder.drop_result()
            stored.append_line(path, trial)
            if trial.outcome is not Outcome.RAN:
                notify(f"  {trial.error}")
    return [done[settings] for settings in wanted]


def _real_engine(request: TuneRequest, simulated: LoadedModel) -> EngineSettings:
    """Refuses now, and not after the simulated trials."""
    assert request.engine and simulated.simulated
    profile, device = simulated.simulated, Device.CPU if simulated.is_cpu else Device.CUDA
    settings = structs.replace(
        request.engine, device=device, model=profile.model, dtype=profile.dtype, quant=profile.quant
    )
    try:
        choose_device(settings, notify)
    except InputError as error:
        raise InputError(
            f"--verify needs a device like the profile's, {profile.name}. {error} To verify on this "
            "machine, give --profile the file that `diagnose calibrate` writes here."
        ) from error
    return settings


def _verify(
    request: TuneRequest, trials: list[Trial], real: EngineSettings, folder: TuneFolder
) -> list[Verified]:
    best = choice.shortlist(trials, request.load.slo, _VERIFIED_TRIALS)
    runners: list[EngineTrials] = []

    def run(settings: Tuned) -> Trial:
        if not runners:  # a resumed tune may need no model
            runners.append(EngineTrials(LoadedModel(real, notify), real, request.load, request.dataset))
        return runners[0].run(settings)

    notify("Verifying on the real engine.")
    measured = _run_all(request, [trial.settings for trial in best], run, folder, folder.verified_path)
    return [
        Verified(
            settings=predicted.settings,
            predicted=predicted,
            measured=actual,
            throughput_error=round(predicted.output_tokens_per_s / actual.output_tokens_per_s - 1, 4)
            if actual.output_tokens_per_s
            else None,
        )
        for predicted, actual in zip(best, measured, strict=True)
    ]


def _save(result: TuneResult, request: TuneRequest, folder: TuneFolder) -> None:
    from batchscope.analysis.report.figures import tuning  # matplotlib is slow to load

    folder.write_result(result)
    if any(trial.outcome is Outcome.RAN for trial in result.trials):
        slo = request.load.objective
        try:
            stored.write_whole(folder.plot_path, tuning.draw(result, slo, result.caption).encode("png"))
        except OSError as error:  # the result is still worth showing
            folder.plot_path.unlink(missing_ok=True)
            notify(f"warning: there is no plot. {describe(error)}")
