"""Break and thin a figure's words by their measured width, so that none is cut or runs into another."""

import functools
import math
import re
import warnings
from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from batchscope.terminal import printable

FONT = FontProperties(size=9.5)
_HINTING = 1.04  # a raster's letters are a little wider than a vector's
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=ms\b|s\b|tokens/s|clients?\b)")
_TICK_GAP_IN = 0.12
_TICK_PAD_PT, _LINE_PT = 3.5, 12
_MOST_LINES = 8


def width_in(text: str, font: FontProperties = FONT) -> float:
    return max(sum(_letter_in(letter, font) for letter in line) for line in text.split("\n"))


@functools.lru_cache(4096)
def _letter_in(letter: str, font: FontProperties) -> float:
    """Between two bars, since a space alone has no extent."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        with_it, without = (
            text_to_path.get_text_width_height_descent(text, font, False)[0] for text in (f"|{letter}|", "||")
        )
    return _HINTING * (with_it - without) / 72


def wrap(text: str, room_in: float, font: FontProperties = FONT) -> str:
    """A word is broken only if no line can hold it. Of an endless name, the middle is left out."""
    lines = [""]
    for word in _BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", printable(" ".join(text.split()))).split(" "):
        for piece in _pieces(word, room_in, font):
            if width_in(longer := f"{lines[-1]} {piece}".lstrip(), font) <= room_in:
                lines[-1] = longer
            else:
                lines.append(piece)
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : 1 - _MOST_LINES // 2] = ["\N{HORIZONTAL ELLIPSIS}"]
    return "\n".join(lines)


def _pieces(word: str, room_in: float, font: FontProperties) -> Iterator[str]:
    start, taken_in = 0, 0.0
    for at, letter in enumerate(word):
        if (taken_in := taken_in + _letter_in(letter, font)) > room_in:
            yield word[start:at]
            start, taken_in = at, _letter_in(letter, font)
    yield word[start:]


def wrap_evenly(text: str, room_in: float, font: FontProperties = FONT) -> str:
    """In as few lines as fit, with no word left alone on the last."""
    least_in = min(room_in, max(width_in(word, font) for word in text.split(" ")) + 0.01)
    rooms_in = (max(least_in, room_in * tenths / 10) for tenths in range(6, 11))
    return min((wrap(text, each, font) for each in rooms_in), key=lambda lines: lines.count("\n"))


def name_places(axes: Axes, names: list[str], room_in: float) -> None:
    """Ticks at 0, 1, 2 and on. Crowded names take two rows, and then only some are given."""
    each_in = room_in / min(len(names), 3) - _TICK_GAP_IN
    names = [wrap(name.replace("_", "_ "), each_in).replace("_ ", "_") for name in names]
    every = math.ceil((max(map(width_in, names)) + _TICK_GAP_IN) * len(names) / room_in - 1e-6)
    places = range(0, len(names), math.ceil(every / 2))
    ticks = axes.set_xticks(places, [names[at] for at in places], parse_math=False)
    for tick in ticks[1::2] if every > 1 else ():
        tick.set_pad(_TICK_PAD_PT + _LINE_PT * max(name.count("\n") + 1 for name in names))
