"""A comparison as a page, and as a flat table."""

from msgspec import structs

from batchscope.analysis.compare.changes import METRICS, Change, Verdict
from batchscope.analysis.compare.comparison import Comparison, describe_change, largest
from batchscope.analysis.compare.names import against
from batchscope.analysis.report.blocks import Block, Card, Fields, Heading, Paragraph, Table, entries
from batchscope.analysis.report.plain_words import what_is_wrong
from batchscope.analysis.report.rows import Rows, plain
from batchscope.analysis.report.settings import describe
from batchscope.analysis.stats.amounts import amount


def opening(comparison: Comparison) -> list[Block]:
    first, *more = comparison.summary
    gate = comparison.regressions
    answer = entries(("Regressions", [] if gate is None else gate or ["none"]), ("Also", more))
    lead = largest(comparison.changes)
    is_well = not gate and all(
        x.verdict is not Verdict.WORSE
        for x in comparison.changes
        if x is lead or x.metric in ("throughput", "slo", "failures")
    )
    return [
        Card(first, answer, is_well=is_well),
        *(Paragraph(text, is_warning=True) for text in comparison.warnings),
    ]


def details(comparison: Comparison) -> list[Block]:
    names = [run.name for run in comparison.runs]
    rows = [[name, *map(describe, values)] for name, values in comparison.settings.items()]
    differing = Table(["setting", *names], rows, text_columns=tuple(range(len(names) + 1)))
    blocks: list[Block] = [
        Heading("Settings that differ"),
        differing if rows else Paragraph("None, of those that are known for two runs or more."),
    ]
    for name in names[1:]:
        if some := [change for change in comparison.changes if change.run == name]:
            blocks += [Heading(against(name, names[0])), _table(some)]
    found = [
        (
            run.name,
            [
                *(f"{what_is_wrong(each)} ({each.cause}): {each.summary}" for each in run.findings[:1]),
                ": ".join(filter(None, [run.source * (run.source != run.name), run.caption])),
            ],
        )
        for run in comparison.runs
    ]
    return [*blocks, Heading("The runs, and what limits each"), Fields(entries(*found))]


def change_rows(comparison: Comparison) -> Rows:
    rows = [structs.astuple(change) for change in comparison.changes]
    return Rows(list(Change.__struct_fields__), [tuple(map(plain, row)) for row in rows])


def _figure(change: Change, value: float, ci95: float | None) -> str:
    return "~" * change.estimated + amount(value) + ("" if ci95 is None else f" +-{amount(ci95)}")


def _table(changes: list[Change]) -> Table:
    rows = [
        [
            str(change.at) * (index == 0 or change.at != changes[index - 1].at),
            METRICS[change.metric].title,
            describe_change(change),
            change.verdict.replace("_", " "),
            _figure(change, change.baseline, change.baseline_ci95),
            _figure(change, change.value, change.value_ci95),
            amount(change.noise) + "?" * change.noise_assumed,
        ]
        for index, change in enumerate(changes)
    ]
    notes = [
        "+- is the 95% interval. The noise is the largest difference that chance explains.",
        "? assumed: a level is too short, or its file too spare, to give its own interval."
        * any(change.noise_assumed for change in changes),
        "~ estimated: the server gave no token counts." * any(change.estimated for change in changes),
        "invalid: in one of the runs, this load was not delivered or its level is unfinished."
        * any(change.verdict is Verdict.INVALID for change in changes),
        "Figures of a simulated run are among these." * changes[0].simulated,
    ]
    header = ["load", "figure", "change", "verdict", "baseline", "this run", "noise"]
    return Table(header, rows, list(filter(None, notes)), (0, 1, 3), header.index("verdict"))
