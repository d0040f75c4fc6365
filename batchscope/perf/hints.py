"""What a user says of a deployment: --model, --gpu, --tp and --quant."""

from dataclasses import dataclass, replace
from typing import Self

from batchscope.errors import InputError
from batchscope.perf.cards import Card, card_of_device, find_card
from batchscope.perf.models import find_shape, nearest_name, shipped_shape
from batchscope.perf.shape import ModelShape
from batchscope.records.choices import Precision, Quant
from batchscope.records.iteration import EngineInfo

MOST_GPUS = 8  # of one machine; links between machines are not modelled
_SPELLINGS = dict.fromkeys(("none", "fp16", "float16", "bfloat16"), "bf16") | {"awq": "int4", "gptq": "int4"}


@dataclass(frozen=True, kw_only=True)
class Hints:
    shape: ModelShape | None = None
    card: Card | None = None
    tp: int | None = None
    precision: Precision | None = None

    @classmethod
    def parse(
        cls, model: str | None = None, gpu: str | None = None, tp: int | None = None, quant: str | None = None
    ) -> Self:
        card, precision = find_card(gpu) if gpu else None, parse_precision(quant, "--quant")
        if tp is not None and not 1 <= tp <= MOST_GPUS:
            raise InputError(f"--tp must be from 1 to {MOST_GPUS}: links between machines are not modelled.")
        return cls(shape=find_shape(model) if model else None, card=card, tp=tp, precision=precision)

    def or_model(self, name: str | None) -> Self:
        """With the model that a server names, or a shipped one like it. No hub is asked."""
        return replace(self, shape=self.shape or shipped_shape(nearest_name(name or "") or ""))

    def or_engine(self, info: EngineInfo | None) -> Self:
        """With what the built-in engine said of itself. It runs on one card."""
        if info is None:
            return self
        shape = self.or_model(info.model).shape
        own = Precision.FP8 if info.quant is Quant.FP8 else shape.precision if shape else Precision.BF16
        card = self.card or card_of_device(info.device_name)
        return replace(self, shape=shape, card=card, tp=self.tp or 1, precision=self.precision or own)


def parse_precision(text: str | None, flag: str) -> Precision | None:
    try:
        return Precision(_SPELLINGS.get(text.lower(), text.lower())) if text else None
    except ValueError:
        raise InputError(f"{flag} {text} is not modelled. These are: {', '.join(Precision)}.") from None
