"""Findings that show themselves in a notebook and print as on the terminal."""

from msgspec import structs

from batchscope.analysis.report.html import to_fragment
from batchscope.analysis.report.terminal import render_finding
from batchscope.analysis.report.verdict import finding_card
from batchscope.records import finding as records

WIDTH = 110


class Finding(records.Finding, frozen=True, kw_only=True):
    """A limit that binds. Its attributes are the keys of a finding in `--json`."""

    def __str__(self) -> str:
        return render_finding(self, WIDTH)

    def __repr__(self) -> str:
        return f"<Finding {self.cause}: {self.summary!r}>"

    def _repr_html_(self) -> str:
        return to_fragment([finding_card(self)])


class Findings(list[Finding]):
    def _repr_html_(self) -> str:
        return to_fragment([finding_card(finding) for finding in self])


def shown(findings: list[records.Finding]) -> Findings:
    return Findings(Finding(**structs.asdict(finding)) for finding in findings)
