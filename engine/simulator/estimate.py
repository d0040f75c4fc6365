"""Choose the profile for some settings, scaled to a card, a model or a precision that was not measured."""

import math
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from batchscope.engine.models.checkpoint import find_shape
from batchscope.engine.simulator.profile import SHIPPED, MeasuredStep, Profile, StepMemory, read_profile
from batchscope.engine.simulator.step_shape import StepShape
from batchscope.errors import InputError
from batchscope.records.bench import Ceilings
from batchscope.records.choices import Dtype, Quant
from batchscope.records.settings import EngineSettings


class _Card(NamedTuple):
    device: str
    memory_gib: float  # that CUDA can use
    peak_tb_per_s: float
    peak_tflop_per_s: float  # dense bfloat16, summed in float32
    has_fp8: bool = True


_BASE = "h100"
_BASE_CARD = _Card("NVIDIA H100 80GB HBM3", 79.18, 3.35, 989)
_CARDS = {
    "a100": _Card("NVIDIA A100 SXM 80GB", 79.2, 2.039, 312, has_fp8=False),
    "a100-40gb": _Card("NVIDIA A100 SXM 40GB", 39.4, 1.555, 312, has_fp8=False),
    "l40s": _Card("NVIDIA L40S", 44.4, 0.864, 362),
    "l4": _Card("NVIDIA L4", 22.0, 0.300, 121),
    "rtx-4090": _Card("NVIDIA GeForce RTX 4090", 23.5, 1.008, 165),
    "rtx-4000-ada": _Card("NVIDIA RTX 4000 Ada", 19.6, 0.360, 107),
}
PROFILE_NAMES = [*sorted(SHIPPED), *_CARDS]

# Judgements, not measurements: docs/simulator.md has the checks on them.
_CARD_UNCERTAINTY, _MODEL_UNCERTAINTY, _PRECISION_UNCERTAINTY = 1.35, 1.3, 1.25
_LAYER_OVERHEAD_MS = 0.025  # small kernels and the gaps between them, which no rate speeds up
_ATTENTION_EFFICIENCY = 0.5  # of the matmul ceiling
_KNEE_SHARPNESS = 4


def profile_for(settings: EngineSettings) -> Profile:
    """It has the model and the precision that the settings ask for."""
    name = settings.profile.lower().replace("_", "-").replace(" ", "-")
    card = next((card for key, card in _CARDS.items() if key.replace("-", "") == name.replace("-", "")), None)
    path = SHIPPED.get(_BASE if card else name, Path(settings.profile).expanduser())
    if not path.is_file():
        raise InputError(
            f"--profile {settings.profile} is neither a file nor one of: {', '.join(PROFILE_NAMES)}."
        )
    measured = read_profile(path)
    if card and settings.quant is Quant.FP8 and not card.has_fp8:
        raise InputError(f"{card.device} has no fp8 matmuls: they begin with Ada and Hopper.")
    wanted = _with_precision(_with_model(_on_card(measured, card) if card else measured, settings), settings)
    return wanted if wanted.uncertainty == measured.uncertainty else _scaled(measured, wanted)


def _on_card(profile: Profile, card: _Card) -> Profile:
    """It is taken to hold the same share of its peak rates as the measured card does."""
    ceilings = _ceilings(profile)
    return structs.replace(
        _less_certain(profile, _CARD_UNCERTAINTY),
        device=card.device,
        memory_gib=card.memory_gib,
        ceilings=Ceilings(
            round(ceilings.memory_tb_per_s * card.peak_tb_per_s / _BASE_CARD.peak_tb_per_s, 3),
            round(ceilings.matmul_tflop_per_s * card.peak_tflop_per_s / _BASE_CARD.peak_tflop_per_s, 1),
        ),
    )


def _with_model(profile: Profile, settings: EngineSettings) -> Profile:
    if settings.model in (None, profile.model):
        return profile
    assert settings.model
    shape = find_shape(settings.model)
    if shape.sizes != profile.config.sizes:
        profile = _less_certain(profile, _MODEL_UNCERTAINTY)
    return structs.replace(profile, model=settings.model, shape=shape)


def _with_precision(profile: Profile, settings: EngineSettings) -> Profile:
    dtype = profile.dtype if settings.dtype is Dtype.AUTO else settings.dtype
    quant = profile.quant if settings.quant is Quant.NONE else settings.quant
    if profile.kind == "cpu" and (dtype, quant) != (profile.dtype, profile.quant):
        raise InputError(
            f"The profile {settings.profile} is of a CPU in {profile.dtype}, and a CPU's speed in another "
            "precision cannot be estimated. Calibrate again with that --dtype and --quant."
        )
    if profile.kind == "cuda" and dtype is Dtype.FLOAT32:
        raise InputError("The engine has no float32 on a GPU. Use --dtype bfloat16 or float16.")
    if quant is not profile.quant:
        ceilings = _ceilings(profile)
        doubled = Ceilings(ceilings.memory_tb_per_s, 2 * ceilings.matmul_tflop_per_s)
        profile = structs.replace(_less_certain(profile, _PRECISION_UNCERTAINTY), ceilings=doubled)
    return structs.replace(profile, dtype=dtype, quant=quant)


def _less_certain(profile: Profile, factor: float) -> Profile:
    """Independent errors add in quadrature."""
    combined = math.exp(math.hypot(math.log(profile.uncertainty), math.log(factor)))
    return structs.replace(profile, uncertainty=combined)


def _ceilings(profile: Profile) -> Ceilings:
    if profile.ceilings is None:
        raise InputError("The profile has no ceilings, so it cannot be scaled to another model or precision.")
    return profile.ceilings


def _scaled(measured: Profile, wanted: Profile) -> Profile:
    """Each measured step keeps its ratio to the time that the ceilings allow it."""
    layers = wanted.config.num_layers / measured.config.num_layers

    def scale_step(step: MeasuredStep) -> MeasuredStep:
        shape = StepShape.of_measured(step)
        launches = layers if measured.kind == "cuda" and not step.graph_rows else 1
        ms = step.ms * _roofline_ms(wanted, shape) / _roofline_ms(measured, shape)
        return structs.replace(step, ms=ms, host_ms=step.host_ms and step.host_ms * launches)

    def scale_memory(point: StepMemory) -> StepMemory:
        before, after = (each.config.step_values(point.tokens, point.requests) for each in (measured, wanted))
        return structs.replace(point, gib=point.gib * after / before)

    return structs.replace(
        wanted,
        uncertainty=round(wanted.uncertainty, 2),
        steps=list(map(scale_step, measured.steps)),
        step_memory=list(map(scale_memory, measured.step_memory)),
    )


def _roofline_ms(profile: Profile, shape: StepShape) -> float:
    config, ceilings, is_fp8 = profile.config, _ceilings(profile), profile.quant is Quant.FP8
    bytes_per_ms, flop_per_ms = ceilings.memory_tb_per_s * 1e9, ceilings.matmul_tflop_per_s * 1e9
    wide_flop_per_ms = flop_per_ms / (2 if is_fp8 else 1)  # the head and attention stay in 16 bits

    def matmul_ms(weights: int, rows: int, value_bytes: int, rate: float) -> float:
        parts_ms = weights * value_bytes / bytes_per_ms, 2 * weights * rows / rate
        return float(sum(ms**_KNEE_SHARPNESS for ms in parts_ms) ** (1 / _KNEE_SHARPNESS))

    layers, head = config.num_layers * config.layer_matmul_weights, config.vocab_size * config.hidden_size
    kv_values = (shape.decode_kv_tokens + shape.prompt_kv_tokens) * config.kv_values_per_token
    attention_flop = 4 * shape.attended_pairs * config.num_layers * config.num_heads * config.head_size
    return (
        config.num_layers * _LAYER_OVERHEAD_MS
        + matmul_ms(layers, shape.rows, 1 if is_fp8 else profile.value_bytes, flop_per_ms)
        + matmul_ms(head, shape.yields, profile.value_bytes, wide_flop_per_ms)
        + kv_values * profile.kv_value_bytes / bytes_per_ms
        + attention_flop / wide_flop_per_ms / _ATTENTION_EFFICIENCY
    )
