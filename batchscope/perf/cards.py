"""GPUs, by their peak rates: those of cards.yaml, and those of a user's file like it."""

import functools
import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from batchscope.errors import InputError
from batchscope.records.validation import read_yaml

_Rate = Annotated[float, Meta(ge=1e-6, le=1e6)]


class Card(Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, max_length=80)]
    title: str = ""
    aliases: tuple[str, ...] = ()
    checked: bool = False  # predictions for it have been held against measurements
    memory_gib: _Rate
    memory_tb_per_s: Annotated[float, Meta(ge=1e-6, le=100)]  # so that GB/s are refused
    bf16_tflop_per_s: _Rate
    fp8_tflop_per_s: _Rate | None = None
    fp4_tflop_per_s: _Rate | None = None
    link_gb_per_s: _Rate = 32  # one way, to the other GPUs; this is PCIe 4.0

    def is_called(self, name: str) -> bool:
        return _plain(name) in map(_plain, filter(None, (self.name, self.title, *self.aliases)))


class _CardsFile(Struct):
    cards: Annotated[list[Card], Meta(min_length=1, max_length=100)]


@functools.cache
def shipped_cards() -> list[Card]:
    return read_yaml(Path(__file__).with_name("cards.yaml"), _CardsFile).cards


@functools.lru_cache(maxsize=64)
def shipped_card(name: str) -> Card | None:
    return next((card for card in shipped_cards() if card.is_called(name)), None)


def card_of_device(name: str) -> Card | None:
    """As the built-in engine names a real or a simulated one."""
    return shipped_card(name.removeprefix("simulated").removesuffix("(estimated)"))


def find_cards(name: str) -> list[Card]:
    """The card of that name, or those in that file."""
    if name.lower().endswith((".yaml", ".yml")):
        return read_yaml(Path(name).expanduser(), _CardsFile).cards
    if card := shipped_card(name):
        return [card]
    known = ", ".join(card.name for card in shipped_cards())
    raise InputError(f"The GPU {name!r} is not one of {known}. For another, give a .yaml file of cards.")


def find_card(name: str) -> Card:
    card, *others = find_cards(name)
    if others:
        raise InputError(f"{name} has {1 + len(others)} cards, and one is needed here.")
    return card


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|amd|instinct|[\W_]", "", name.lower())
