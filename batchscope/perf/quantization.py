"""What a checkpoint's quantization_config says of its precision, in each quantizer's spelling."""

import re
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from batchscope.errors import InputError
from batchscope.perf.shape import ModelShape
from batchscope.records.choices import Precision

_TEXT_ATTENTION = re.compile(
    r"(?!.{0,200}(?:vision|visual|audio|norm))(?:.{0,200}layers\.(\d+)\.)?.{0,200}self_attn"
)


class _Weights(Struct, frozen=True):
    type: str = "int"
    num_bits: int = 8
    group_size: int | None = None


class _Group(Struct):
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None


class _Config(Struct):
    quant_method: str = ""
    quant_algo: str | None = None
    bits: int = 4
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    # The modules that stay as they were.
    modules_to_not_convert: list[str] | None = None
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    exclude_modules: list[str] | None = None


def quantized(shape: ModelShape, data: object) -> ModelShape:
    try:
        config = msgspec.convert(data, _Config)
    except msgspec.ValidationError as error:
        raise InputError(f"The quantization_config of {shape.name} is not usable: {error}.") from error
    groups = list((config.config_groups or {}).values())
    method = (config.quant_algo or config.quant_method).lower().removeprefix("fbgemm_")
    if config.sparsity_config:
        method = "sparsity"
    elif method == "compressed-tensors" and len(formats := {group.weights for group in groups}) == 1:
        method = _name_of(formats.pop() or _Weights())
    elif method in ("awq", "gptq", "auto-round"):
        method = f"int{config.bits}"
    if method not in list(Precision):
        raise InputError(
            f"{shape.name} is quantized with {method[:40]!r}, whose cost is not modelled. These are: "
            f"{', '.join(list(Precision)[1:])}."
        )
    return replace(
        shape,
        precision=Precision(method),
        quantizes_attention=not _spares_attention(config, shape.layers),
        quantizes_activations=all(group.input_activations for group in groups),
    )


def _name_of(weights: _Weights) -> str:
    names = {"float8": "fp8", "float4": "mxfp4" if weights.group_size == 32 else "nvfp4"}
    return names.get(kind := f"{weights.type}{weights.num_bits}", kind)


def _spares_attention(config: _Config, layers: int) -> bool:
    """In all the layers by a pattern, or in most of them by number."""
    lists = config.modules_to_not_convert, config.ignore, config.ignored_layers, config.exclude_modules
    matches = (_TEXT_ATTENTION.match(name[:200]) for names in lists for name in names or ())
    numbers = {found[1] for found in matches if found}
    return None in numbers or 2 * len(numbers) > layers
