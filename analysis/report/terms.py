"""Spell out each abbreviation where a page first has it."""

import re
from dataclasses import replace

from batchscope.analysis.report.blocks import Block, Card, Entries, Fields, Paragraph, Pictures, Table

# The words that spell each out, and the note for a page that lacks them.
TERMS = {
    "KV": ("key-value", "KV is the key-value cache: the memory that holds each request's tokens."),
    "TTFT": ("time to first token", "TTFT is the time to first token."),
    "ITL": ("inter-token latency", "ITL is the inter-token latency: the time between a reply's tokens."),
    "SLO": (
        "service-level objective",
        "SLO is the service-level objective: the bounds on a request's waits.",
    ),
}


def spelled_out(blocks: list[Block]) -> list[Block]:
    """By a note beside the text, which may be a user's and so is not changed."""
    left = dict(TERMS)

    def notes(*texts: str) -> list[str]:
        text = " ".join(texts)
        met = [left.pop(term) for term in list(left) if re.search(rf"\b{term}\b", text)]
        return [note for words, note in met if words not in text.lower()]

    def noted(entries: Entries, title: str = "") -> Entries:
        return [(label, items + notes(title, label, *items)) for label, items in entries]

    done: list[Block] = []
    for block in blocks:
        match block:
            case Card(title, answer, grounds):
                done.append(replace(block, answer=noted(answer, title), grounds=noted(grounds, title)))
                done += _said(notes(title))
            case Fields(entries):
                done.append(Fields(noted(entries)))
            case Table(header, rows, own):
                done += [*_said(notes(*header, *(cell for row in rows for cell in row), *own)), block]
            case Pictures(charts):
                done += [*_said(notes(*(chart.title for chart in charts.values()))), block]
            case Paragraph(text):
                done += [block, *_said(notes(text))]
            case _:
                done.append(block)
    return done


def _said(notes: list[str]) -> list[Block]:
    return [Paragraph(" ".join(notes))] if notes else []
