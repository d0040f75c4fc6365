"""Spell out each abbreviation where a page first has it."""

import re
from dataclasses import replace

from batchscope.analysis.report.blocks import Block, Card, Entries, Fields, Paragraph, Table

_TERMS = {
    "KV": "key-value cache",
    "TTFT": "time to first token",
    "ITL": "inter-token latency",
    "SLO": "service-level objective",
}
COMMAND = "Command"  # the label of an entry that is copied, and so gets no note


def spelled_out(blocks: list[Block]) -> list[Block]:
    """By a note beside the text, whose own words may be a user's and so are not changed."""
    left = dict(_TERMS)

    def notes(*texts: str) -> list[str]:
        return _take(left, " ".join(texts))

    def noted(*texts: str) -> str:
        return texts[-1] + (f" ({'; '.join(met)})" if (met := notes(*texts)) else "")

    def each_noted(entries: Entries) -> Entries:
        return [
            (label, items if label == COMMAND else [noted(label, item) for item in items])
            for label, items in entries
        ]

    done: list[Block] = []
    for block in blocks:
        match block:
            case Card(title, answer, grounds, is_well):
                done.append(Card(noted(title), each_noted(answer), each_noted(grounds), is_well))
            case Fields(entries):
                done.append(Fields(each_noted(entries)))
            case Table(header, rows, own):
                met = notes(*header, *(cell for row in rows for cell in row), *own)
                done.append(replace(block, notes=[*_said(met), *own]))
            case Paragraph(text):
                done.append(replace(block, text=noted(text)))
            case _:
                done.append(block)
    return done


def notes_on(title: str) -> list[str]:
    """For a figure, which may be seen without its page."""
    return _said(_take(dict(_TERMS), title))


def _take(left: dict[str, str], text: str) -> list[str]:
    met = {term: left.pop(term) for term in list(left) if re.search(rf"\b{term}\b", text)}
    return [f"{term}: {words}" for term, words in met.items() if f"({term})" not in text]


def _said(notes: list[str]) -> list[str]:
    return [f"{'; '.join(notes)}."] if notes else []
