"""Measure this machine into a profile, and say how well the simulator's model fits it."""

import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from msgspec import structs

from batchscope.engine import calibration
from batchscope.engine.build import LoadedModel, choose_device, release_device_memory
from batchscope.engine.peak_rates import measure_peak_rates
from batchscope.engine.simulator.device import step_time_of
from batchscope.engine.simulator.profile import Profile, write_profile
from batchscope.engine.simulator.step_memory import step_bytes
from batchscope.errors import InputError
from batchscope.records.choices import Device
from batchscope.records.output_file import refuse_if_input, refuse_if_stored
from batchscope.records.settings import EngineSettings
from batchscope.terminal import notify

_COMPARED_TOKENS = 16_384


@dataclass(frozen=True)
class Calibration:
    path: Path
    profile: Profile
    mean_fit_error: float
    worst_fit_error: float
    largest_step_tokens: int
    bytes_per_budgeted_token: int


def calibrate(settings: EngineSettings, seconds: float, path: Path, *, replace: bool) -> Calibration:
    refuse_if_input(path, settings.files)
    _check_writable(path, replace=replace)
    if choose_device(settings, lambda _: None) is Device.SIM:
        raise InputError(
            "calibrate measures a real device, and these settings give the simulator. It needs PyTorch, and "
            "for the preset an NVIDIA GPU: --device cuda says what is missing. On a CPU leave out --model."
        )
    model = LoadedModel(settings, notify)
    profile = calibration.calibrate(model, settings, seconds, lambda name: notify(f"Measuring {name}."))
    device = model.device
    del model
    release_device_memory(device)
    notify("Measuring the device's ceilings.")
    profile = structs.replace(profile, ceilings=measure_peak_rates(device, profile.dtype, profile.quant))
    write_profile(profile, path)

    fitted = step_time_of(profile)
    timed = [(each.step, each.ms) for each in profile.steps if not each.waits_for_host]
    errors = [abs(fitted.device_ms(shape) / ms - 1) for shape, ms in timed]
    added_bytes = step_bytes(profile, 2 * _COMPARED_TOKENS, 1) - step_bytes(profile, _COMPARED_TOKENS, 1)
    largest = int(max(shape.tokens for shape, _ in timed))
    return Calibration(path, profile, fmean(errors), max(errors), largest, added_bytes // _COMPARED_TOKENS)


def _check_writable(path: Path, *, replace: bool) -> None:
    """Before the minutes of measuring, not after."""
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. Name the profile's file, as in my-card.yaml.")
    refuse_if_stored(path)
    if path.exists() and not replace:
        raise InputError(f"{path} exists. Choose another --out, or add --replace.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"Cannot write the profile {path}: its folder is missing or read-only.")
