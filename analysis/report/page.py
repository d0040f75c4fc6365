"""A report's contents, in their order."""

from collections import Counter

from batchscope.analysis.report import settings, tuning
from batchscope.analysis.report.blocks import Block, Fields, Heading, Page, Pictures, Table, entries
from batchscope.analysis.report.charts import KINDS
from batchscope.analysis.report.conversations import conversation_blocks
from batchscope.analysis.report.figures.style import Chart
from batchscope.analysis.report.fleet import fleet_blocks
from batchscope.analysis.report.subject import Settings, Subject
from batchscope.analysis.report.terminal import level_notes, level_rows
from batchscope.analysis.report.verdict import config_blocks, opening
from batchscope.records.load import Level
from batchscope.records.tune import TuneResult

Charts = dict[str, list[Chart]]


def report_page(subject: Subject, charts: Charts) -> Page:
    named = {
        name + f"-{number}" * (number > 1): chart
        for name, some in charts.items()
        for number, chart in enumerate(some, 1)
    }
    figures: list[Block] = [Heading("Figures"), Pictures(named)] if named else []
    blocks = [*opening(subject), *figures, *tables(subject), *missing(subject, charts), *background(subject)]
    return Page(title(subject), blocks)


def title(subject: Subject) -> str:
    return f"{'Diagnosis' if subject.findings else 'Tuning'}: {subject.name}"


def tables(subject: Subject) -> list[Block]:
    blocks = fleet_blocks(subject.overview)
    for name, levels in subject.curves.items():
        table = _table(level_rows(levels), level_notes(levels) + _failures(levels))
        blocks += [Heading("Levels" + f" of {name}" * (len(subject.curves) > 1)), table]
        blocks += conversation_blocks(levels)
    blocks += _trials(subject.tune) if subject.tune else []
    config = config_blocks(subject)
    return blocks + ([Heading("The recommendation as settings"), *config] if config else [])


def missing(subject: Subject, charts: Charts) -> list[Block]:
    titles: dict[str, list[str]] = {}
    applies = {
        "replicas": subject.overview.replicas[1:],
        "cache": any(x.conversations for x in subject.levels),
    }
    for name, kind in KINDS.items():
        if subject.findings and not charts[name] and applies.get(name, True):
            titles.setdefault(kind.how_to_collect(subject), []).append(kind.title)
    listed = [("; ".join(names), [how]) for how, names in titles.items()]
    return [Heading("Figures left out, and how to collect them"), Fields(listed)] if listed else []


def background(subject: Subject) -> list[Block]:
    def listed(values: Settings | dict[str, str]) -> list[str]:
        return ["; ".join(f"{name}: {settings.describe(value)}" for name, value in values.items())]

    server = dict(subject.server_settings)
    if subject.overview.replicas[1:]:  # one replica's value is not the fleet's
        unlike = {name for row in subject.overview.replicas for name in row.settings}
        server |= dict.fromkeys(unlike, "differs by replica") | {"replicas": len(subject.overview.replicas)}
    facts = entries(
        ("Scenario's title", [subject.description and f'"{subject.description}"']),
        ("Server", listed(server)),
        ("Load", listed(subject.load_settings)),
        ("Measured with", [subject.tool, *listed(subject.environment)]),
        ("Read from", subject.inputs),
    )
    return [Heading("Settings and sources"), Fields(facts)]


def _table(rows: list[list[str]], notes: list[str], text_columns: tuple[int, ...] = ()) -> Table:
    header = [f"{top} {name}".strip() for top, name in zip(*rows[:2], strict=True)]
    return Table(header, rows[2:], notes, text_columns)


def _failures(levels: list[Level]) -> list[str]:
    """By kind alone: a server's own words may repeat a prompt."""
    counts = sum((Counter(level.failures) for level in levels), Counter[str]())
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    return [f"Failed requests: {kinds}. The run folder's requests.jsonl has the errors."] * bool(kinds)


def _trials(result: TuneResult) -> list[Block]:
    rows, notes = tuning.trial_rows(result), tuning.trial_notes(result)
    marked = ["The trial with a * is the recommended one."] * bool(result.recommended)
    blocks: list[Block] = [Heading("Trials"), _table(rows, marked + notes, (len(rows[0]) - 1,))]
    if result.verified:
        header, *verified = tuning.verified_rows(result)
        blocks += [Heading(tuning.verified_title(result)), Table(header, verified)]
    return blocks
