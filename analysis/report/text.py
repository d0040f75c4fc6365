"""A page as plain text for the terminal, without its figures."""

import textwrap

from batchscope.analysis.report.blocks import (
    Block,
    Card,
    Code,
    Entries,
    Fields,
    Heading,
    Paragraph,
    Pictures,
    Table,
    one_line,
)
from batchscope.terminal import printable

_WIDEST_LABEL = 19


def to_text(blocks: list[Block], width: int) -> str:
    return "\n\n".join(filter(None, (_block(block, width) for block in blocks)))


def _block(block: Block, width: int) -> str:
    match block:
        case Heading(text):
            return f"{one_line(text)}:"
        case Paragraph(text, is_warning):
            return _wrap("Warning: " * is_warning + text, width)
        case Card(title, answer, grounds):
            return "\n".join([_wrap(title, width), *_entries(answer + grounds, width)])
        case Fields(entries):
            return "\n".join(_entries(entries, width))
        case Table():
            return "\n".join([*_table(block), *(_wrap(note, width) for note in block.notes)])
        case Code(title, lines):
            return printable("\n  ".join([f"{title}:", *lines]))
        case Pictures():
            return ""


def _wrap(text: str, width: int, lead: str = "") -> str:
    indent = " " * (min(len(lead), _WIDEST_LABEL + 4) + 2)
    # Flags and paths must survive copying.
    whole = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(one_line(text), width, initial_indent=lead, subsequent_indent=indent, **whole)  # type: ignore[arg-type]


def _entries(entries: Entries, width: int) -> list[str]:
    column = min(_WIDEST_LABEL, max((len(label) for label, _ in entries), default=0))
    return [
        _wrap(item, width, f"  {'' if index else one_line(label):{column}}  ")
        for label, items in entries
        for index, item in enumerate(items)
    ]


def _table(table: Table) -> list[str]:
    rows = [list(map(one_line, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{'<' if index in table.text_columns else '>'}{width}" for index, width in enumerate(widths)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in rows]
