"""A checkpoint's tensors by name: from safetensors files, or seeded random numbers."""

from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchscope.engine.models import fp8
from batchscope.engine.models.config import FP8_BLOCK, ModelConfig
from batchscope.errors import InputError

_SCALE_ENDINGS = ("_scale", "_scale_inv")  # despite its name, the second multiplies too


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        """With its scales, if it has 8 bits."""


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}
        for path in sorted(folder.glob("*.safetensors")):
            try:
                file: Any = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise InputError(f"Cannot read the weights in {path}: {error}.") from error
            self._files.update(dict.fromkeys(file.keys(), file))
        if not self._files:
            raise InputError(f"{folder} has no .safetensors file. Other weight formats are not read.")

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        tensor, where = self._first(name), f"{name} in {self._folder}"
        if not tensor.is_floating_point():
            raise InputError(
                f"{where} holds integers. The engine reads floating-point weights, fp8 included."
            )
        if tensor.shape != shape:
            raise InputError(f"{where} is {tuple(tensor.shape)}, but config.json implies {shape}.")
        if tensor.itemsize > 1:
            return tensor, None
        return tensor, _spread(self._first(*(name + each for each in _SCALE_ENDINGS)), shape, where)

    def _first(self, *names: str) -> Tensor:
        if not (name := next(filter(self.has, names), None)):
            raise InputError(f"The weights in {self._folder} lack {' or '.join(names)}. Is a shard missing?")
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor


def _spread(scale: Tensor, shape: tuple[int, ...], where: str) -> Tensor:
    """Scales as they are published, for a matrix, an output or a block, in the form that we keep."""
    outputs, blocks = shape[0], [-(-size // FP8_BLOCK) for size in shape]
    sizes = [size for size in scale.shape if size > 1]
    if scale.is_floating_point() and len(shape) == 2 and (scale.float() >= 0).all():
        scale = scale.float().clamp(min=fp8.LEAST_SCALE)
        if sizes in ([], [outputs]):
            return scale.reshape(-1, 1)
        if sizes == [size for size in blocks if size > 1]:
            return scale.reshape(blocks).repeat_interleave(FP8_BLOCK, dim=0)[:outputs]
    raise InputError(
        f"The scales of {where} are not positive numbers for the matrix, for each output, or for each block "
        f"of {FP8_BLOCK} by {FP8_BLOCK}."
    )


class RandomTensors:
    """Not zeros: a GPU multiplies those faster than real data."""

    STD = 0.02

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._generator = dtype, torch.Generator(device).manual_seed(0)
        self._embedding_std = self.embedding_std(config)

    @classmethod
    def embedding_std(cls, config: ModelConfig) -> float:
        """Random attention drowns a small embedding, and a prompt's tokens then all choose a few experts."""
        return 16.0 if config.routing else cls.STD

    def has(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...]) -> tuple[Tensor, None]:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        if "norm" in name:
            return tensor.fill_(1), None
        std = self._embedding_std if "embed_tokens" in name else self.STD
        return tensor.normal_(0, std, generator=self._generator), None
