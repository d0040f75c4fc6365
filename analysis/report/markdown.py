"""A page as Markdown, for a bug report or a notebook's cell."""

import re
from urllib.parse import quote

from batchscope.analysis.report.blocks import (
    Block,
    Card,
    Code,
    Entries,
    Fields,
    Heading,
    Page,
    Paragraph,
    Pictures,
    Table,
    one_line,
)
from batchscope.analysis.report.terms import spelled_out
from batchscope.terminal import printable

# Letters and digits, with single marks between them. A backslash would stop emphasis, but not a link, a
# mention of a user or an issue, or an emoji, so every other word goes into a code span.
_PLAIN = re.compile(r"""[("']?[-+]{0,2}[^\W_]+(?:[-_.,/:'=][^\W_]+)*[%)"',.;:?!]*|[-+=]""")
_WORD = re.compile(r"`[^`]+`\S*|\S+")
_LINKS = re.compile(r"www\.|:[a-z_]+:|^gh-\d", re.IGNORECASE)
_OPENS_A_LIST = re.compile(r"\d+[.)]|[-+=]")


def to_markdown(page: Page, figures_folder: str | None) -> str:
    return f"# {escape(page.title)}\n\n{to_fragment(page.blocks, figures_folder)}\n"


def to_fragment(blocks: list[Block], figures_folder: str | None = None) -> str:
    """Without a folder for their files, figures are given by their titles."""
    return "\n\n".join(_block(block, figures_folder) for block in spelled_out(blocks))


def escape(text: str, *, starts_line: bool = True) -> str:
    words = _WORD.findall(one_line(text))
    escaped = list(map(_word, words))
    if starts_line and words and _OPENS_A_LIST.fullmatch(words[0]):
        escaped[0] = _span(words[0])
    return " ".join(escaped)


def _word(word: str) -> str:
    if _PLAIN.fullmatch(word) and not _LINKS.search(word):
        return word
    core = word.rstrip(".,;:)") or word
    return _span(core) + word[len(core) :]


def _span(word: str) -> str:
    """A bar ends a table's cell even inside a span."""
    return "&#124;".join(
        f"{_fence(part, 1)}{_padded(part)}{_fence(part, 1)}" * bool(part) for part in word.split("|")
    )


def _padded(text: str) -> str:
    return f" {text} " if "`" in text else text


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(block: Block, figures_folder: str | None) -> str:
    match block:
        case Heading(text):
            return f"## {escape(text)}"
        case Paragraph(text, is_warning):
            return "> " * is_warning + escape(text)
        case Card(title, answer, grounds):
            return f"## {escape(title)}\n\n{_entries(answer + grounds)}".rstrip()
        case Fields(entries):
            return _entries(entries)
        case Table():
            return _table(block)
        case Code(title, lines):
            text = printable("\n".join(lines))
            return f"{escape(title)}:\n\n{_fence(text, 3)}\n{text}\n{_fence(text, 3)}"
        case Pictures(charts):
            if figures_folder is None:
                return "\n".join(f"- {escape(chart.title)}" for chart in charts.values())
            folder = quote(figures_folder, errors="surrogateescape")
            return "\n\n".join(f"![{escape(c.title)}]({folder}/{name}.png)" for name, c in charts.items())


def _entries(entries: Entries) -> str:
    lines = []
    for label, items in entries:
        lead = f"- **{escape(label)}:**"
        listed = [lead, *(f"  - {escape(item)}" for item in items)]
        lines += listed if len(items) > 1 else [f"{lead} {escape(items[0])}"]
    return "\n".join(lines)


def _table(table: Table) -> str:
    rule = ["---" if index in table.text_columns else "---:" for index in range(len(table.header))]
    header, *rows = ([escape(cell, starts_line=False) for cell in row] for row in (table.header, *table.rows))
    lines = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
    return "\n\n".join([lines, *map(escape, table.notes)])
