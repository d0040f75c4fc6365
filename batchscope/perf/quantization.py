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
    block_structure: tuple[int, ...] | None = None


class _Group(Struct):
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None


class Quantization(Struct):
    quant_method: str = ""
    quant_algo: str | None = None
    bits: int = 4
    weight_block_size: tuple[int, ...] | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    # The modules that stay as they were.
    modules_to_not_convert: list[str] | None = None
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    exclude_modules: list[str] | None = None

    @classmethod
    def of(cls, data: object, model: str) -> "Quantization":
        try:
            return msgspec.convert(data, cls)
        except msgspec.ValidationError as error:
            raise InputError(f"The quantization_config of {model} is not usable: {error}.") from error

    @property
    def method(self) -> str:
        """The name of a Precision, if it is one."""
        method = (self.quant_algo or self.quant_method).lower().removeprefix("fbgemm_")
        sparsity = self.sparsity_config or {"format": "dense"}
        if sparsity.get("format") != "dense" or sparsity.get("sparsity_structure") == "2:4":
            return "sparsity"
        formats = {_name_of(group.weights or _Weights()) for group in self._groups}
        if method == "compressed-tensors" and len(formats) == 1:
            return formats.pop()
        return f"int{self.bits}" if method in ("awq", "gptq", "auto-round") else method

    @property
    def quantizes_activations(self) -> bool:
        return all(group.input_activations for group in self._groups)

    @property
    def blocks(self) -> set[tuple[int, ...]]:
        """The outputs and inputs that share a scale, where that is not a whole matrix or output."""
        weights = [group.weights for group in self._groups if group.weights]
        sizes = (x.block_structure or ((1, x.group_size) if x.group_size else None) for x in weights)
        return {size for size in (self.weight_block_size, *sizes) if size and min(size) > 0}

    def spares_attention(self, layers: int) -> bool:
        """In all the layers by a pattern, or in most of them by number."""
        lists = self.modules_to_not_convert, self.ignore, self.ignored_layers, self.exclude_modules
        matches = (_TEXT_ATTENTION.match(name[:200]) for names in lists for name in names or ())
        numbers = {found[1] for found in matches if found}
        return None in numbers or 2 * len(numbers) > layers

    @property
    def _groups(self) -> list[_Group]:
        return list((self.config_groups or {}).values())


def quantized(shape: ModelShape, data: object) -> ModelShape:
    config = Quantization.of(data, shape.name)
    method = config.method
    if method not in list(Precision):
        raise InputError(
            f"{shape.name} is quantized with {method[:40]!r}, whose cost is not modelled. These are: "
            f"{', '.join(list(Precision)[1:])}."
        )
    return replace(
        shape,
        precision=Precision(method),
        quantizes_attention=not config.spares_attention(shape.layers),
        quantizes_activations=config.quantizes_activations,
    )


def _name_of(weights: _Weights) -> str:
    names = {"float8": "fp8", "float4": "mxfp4" if weights.group_size == 32 else "nvfp4"}
    return names.get(kind := f"{weights.type}{weights.num_bits}", kind)
