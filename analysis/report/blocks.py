"""What a page is made of. Every string is plain text, which the writer of each format escapes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from batchscope.terminal import printable

if TYPE_CHECKING:
    from batchscope.analysis.report.figures.style import Chart

Entries = list[tuple[str, list[str]]]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Fields:
    entries: Entries


@dataclass(frozen=True)
class Card:
    """A conclusion, what follows from it, and its grounds."""

    title: str
    answer: Entries  # short enough for a phone's first screen
    grounds: Entries = field(default_factory=list)
    is_well: bool = False


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: tuple[int, ...] = ()  # the others hold numbers, and align right
    verdict_column: int | None = None  # a page colours its "better" and "worse"


@dataclass(frozen=True)
class Code:
    title: str
    lines: list[str]


@dataclass(frozen=True)
class Pictures:
    charts: dict[str, "Chart"]  # by a name that can be a file's


Block = Heading | Paragraph | Fields | Card | Table | Code | Pictures


@dataclass(frozen=True)
class Page:
    title: str
    blocks: list[Block]


def entries(*pairs: tuple[str, Iterable[str | None]]) -> Entries:
    """Without empty items, or the labels that have no other."""
    return [(label, kept) for label, items in pairs if (kept := [item for item in items if item])]


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))
