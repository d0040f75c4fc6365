"""The device that the simulator stands for: a profile, carried to the card, model and precision asked for."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path

from batchscope.engine.models.checkpoint import LARGE_MODEL, PRESETS
from batchscope.engine.models.config import ModelConfig
from batchscope.engine.simulator.profile import SHIPPED, MeasuredStep, Profile, read_profile
from batchscope.engine.simulator.step_memory import step_bytes
from batchscope.errors import InputError
from batchscope.perf.calibration import HostStep, calibrate
from batchscope.perf.cards import Card, find_card, shipped_card, shipped_cards
from batchscope.perf.deployment import Deployment
from batchscope.perf.models import find_shape
from batchscope.perf.prior import Constants
from batchscope.perf.roofline import narrow_tflop_per_s
from batchscope.perf.shape import ModelShape
from batchscope.perf.step_time import RowFactors, StepTime
from batchscope.records.bench import PeakRates
from batchscope.records.choices import Dtype, Precision, Quant
from batchscope.records.settings import EngineSettings

_BASE = "h100"
_USUAL_RATES = PeakRates(3, 700)
# Judgements, not measurements: docs/simulator.md has the checks on them.
_CARD_UNCERTAINTY, _MODEL_UNCERTAINTY, _PRECISION_UNCERTAINTY = 1.35, 1.3, 1.25


@dataclass(frozen=True, kw_only=True)
class SimulatedDevice:
    measured: Profile
    name: str
    model: str
    config: ModelConfig
    dtype: Dtype
    quant: Quant
    ceilings: PeakRates | None
    uncertainty: float  # above 1 for an estimate: true step times may be this many times longer, or shorter
    time: StepTime

    @property
    def is_cpu(self) -> bool:
        return self.measured.kind == "cpu"

    @property
    def basis(self) -> object:
        """All that its steps depend on."""
        deployment = self.time.deployment
        is_measured = (self.model, self.uncertainty) == (self.measured.model, self.measured.uncertainty)
        return self.measured if is_measured else (self.measured, deployment.card, _sizes(deployment.shape))

    def step_bytes(self, tokens: int, requests: int) -> int:
        before, after = (each.step_values(tokens, requests) for each in (self.measured.config, self.config))
        return step_bytes(self.measured, tokens, requests) * after // before


def device_for(settings: EngineSettings) -> SimulatedDevice:
    card, path = shipped_card(settings.profile), Path(settings.profile).expanduser()
    if not (card or path.is_file()):
        names = ", ".join(card.name for card in shipped_cards())
        raise InputError(f"--profile {settings.profile} is neither a file nor one of: {names}.")
    if card:
        model = settings.model or LARGE_MODEL
        config, shape = _model_named(model)
        measured_on, path = _nearest_profile(card, shape, settings.quant)
        profile, quant = read_profile(path), settings.quant
    else:
        profile = read_profile(path)
        model = settings.model or profile.model
        quant = profile.quant if settings.quant is Quant.NONE else settings.quant
        is_own = model == profile.model
        config, shape = (profile.config, profile.config.shape(model)) if is_own else _model_named(model)
    measured = _deployment_of(profile)
    other_card = held_by(card, measured.card) if card and card.name != measured_on else None
    dtype = profile.dtype if settings.dtype is Dtype.AUTO else settings.dtype
    wanted = _with_precision(replace(measured, shape=shape, card=other_card or measured.card), profile, quant)
    _check(settings, profile, wanted, dtype, quant)
    doubts = (
        profile.uncertainty,
        _CARD_UNCERTAINTY if other_card else 1,
        _MODEL_UNCERTAINTY if _sizes(shape) != _sizes(measured.shape) else 1,
        _PRECISION_UNCERTAINTY if (wanted.precision, quant) != (measured.precision, profile.quant) else 1,
    )
    return SimulatedDevice(
        measured=profile,
        name=wanted.card.name,
        model=model,
        config=config,
        dtype=dtype,
        quant=quant,
        ceilings=profile.ceilings and _peak_rates(wanted),
        uncertainty=round(math.exp(math.hypot(*map(math.log, doubts))), 2),  # independent errors
        time=step_time_of(profile, wanted),
    )


def _model_named(name: str) -> tuple[ModelConfig, ModelShape]:
    shape = PRESETS[name].shape(name) if name in PRESETS else find_shape(name)
    return PRESETS.get(name) or ModelConfig.like(shape), shape


def _nearest_profile(card: Card, shape: ModelShape, quant: Quant) -> tuple[str, Path]:
    """And its card. Experts and fp8 run other kernels, so they matter more than the card does."""
    is_fp8 = quant is Quant.FP8 or (shape.precision is Precision.FP8 and shape.quantizes_activations)
    experts, fp8 = "-experts" * bool(shape.experts), "-fp8" * is_fp8
    return next(
        (name, SHIPPED[name + kind])
        for kind in (experts + fp8, experts, "")
        for name in (card.name, _BASE)
        if name + kind in SHIPPED
    )


def step_time_of(profile: Profile, deployment: Deployment | None = None) -> StepTime:
    measured, has_ceilings = _deployment_of(profile), profile.ceilings is not None
    constants, by_rows = _calibrated(measured, tuple(profile.steps), profile.kind == "cpu", has_ceilings)
    deployment = deployment or measured
    return StepTime(deployment, constants, by_rows if deployment.card == measured.card else None)


def _deployment_of(profile: Profile) -> Deployment:
    """Its card has the measured ceilings for rates. Without those the fit must find them."""
    ceilings = profile.ceilings or _USUAL_RATES
    wide = ceilings.matmul_tflop_per_s / (2 if profile.quant is Quant.FP8 and profile.kind == "cuda" else 1)
    card = Card(
        name=profile.device,
        memory_gib=profile.memory_gib,
        memory_tb_per_s=ceilings.memory_tb_per_s,
        bf16_tflop_per_s=wide,
        fp8_tflop_per_s=2 * wide if profile.kind == "cuda" else None,
    )
    deployment = Deployment(
        shape=profile.config.shape(profile.model), card=card, value_bytes=profile.value_bytes
    )
    return _with_precision(deployment, profile, profile.quant)


def held_by(card: Card, measured: Card) -> Card:
    """It is taken to hold the same share of its peak rates as the measured H100 does."""
    base = find_card(_BASE)
    wide = measured.bf16_tflop_per_s * card.bf16_tflop_per_s / base.bf16_tflop_per_s
    return Card(
        name=card.title,
        memory_gib=card.memory_gib,
        memory_tb_per_s=measured.memory_tb_per_s * card.memory_tb_per_s / base.memory_tb_per_s,
        bf16_tflop_per_s=wide,
        fp8_tflop_per_s=card.fp8_tflop_per_s and 2 * wide,
    )


def _with_precision(deployment: Deployment, profile: Profile, quant: Quant) -> Deployment:
    is_fp8 = quant is Quant.FP8
    return replace(
        deployment,
        precision=Precision.FP8 if is_fp8 else deployment.shape.precision,
        kv_precision=Precision.FP8 if is_fp8 and profile.kind == "cuda" else Precision.BF16,
    )


def _check(
    settings: EngineSettings, profile: Profile, wanted: Deployment, dtype: Dtype, quant: Quant
) -> None:
    if profile.kind == "cuda" and quant is Quant.FP8 and not wanted.card.fp8_tflop_per_s:
        raise InputError(f"{wanted.card.name} has no fp8 matmuls: they begin with Ada and Hopper.")
    is_changed = (dtype, quant, wanted.shape.precision) != (profile.dtype, profile.quant, Precision.BF16)
    if profile.kind == "cpu" and is_changed:
        raise InputError(
            f"The profile {settings.profile} is of a CPU in {profile.dtype}, and a CPU's speed in another "
            "precision cannot be estimated. Calibrate again with that --dtype and --quant."
        )
    if profile.kind == "cuda" and dtype is Dtype.FLOAT32:
        raise InputError("The engine has no float32 on a GPU. Use --dtype bfloat16 or float16.")


def _sizes(shape: ModelShape) -> object:
    """Models that agree in these take the same time."""
    return shape.hidden_size, shape.vocab_size, shape.attention, shape.mlp_weights, shape.experts


def _peak_rates(deployment: Deployment) -> PeakRates:
    card = deployment.card
    matmuls = narrow_tflop_per_s(deployment) or card.bf16_tflop_per_s
    return PeakRates(round(card.memory_tb_per_s, 4), round(matmuls, 4))


@functools.lru_cache(maxsize=8)
def _calibrated(
    deployment: Deployment, steps: tuple[MeasuredStep, ...], is_cpu: bool, has_ceilings: bool
) -> tuple[Constants, RowFactors]:
    device = [(each.step, each.ms) for each in steps if not each.waits_for_host]
    # A CPU's host time holds the device's, so there only the rest counts.
    busy = ((each, each.idle_ms if is_cpu else each.host_ms) for each in steps)
    host = [HostStep(each.step, ms, each.idle_ms) for each, ms in busy if ms]
    return calibrate(deployment, device, host, is_near_ceilings=has_ceilings and not is_cpu)
