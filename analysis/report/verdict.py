"""The conclusions that open a report."""

from batchscope.analysis.report import tuning
from batchscope.analysis.report.blocks import Block, Card, Code, Paragraph, entries
from batchscope.analysis.report.fleet import describe_replicas
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.report.terminal import describe_breakdown, describe_spans
from batchscope.records.finding import Cause, Finding
from batchscope.records.tune import TuneResult


def opening(subject: Subject) -> list[Block]:
    blocks: list[Block] = [Paragraph(subject.caption)] if subject.caption else []
    if subject.simulated:
        which = "This run is" if any(each.simulated for each in subject.findings) else "The tune's trials are"
        blocks.append(
            Paragraph(f"{which} simulated: no model ran, and step times come from a profile.", True)
        )
    blocks += map(finding_card, subject.findings)
    blocks += [Paragraph(subject.search_summary)] if subject.search_summary else []
    return blocks + (_recommendation(subject.tune, subject.caption) if subject.tune else [])


def finding_card(finding: Finding, lead: str = "") -> Card:
    gain, limit = finding.predicted_gain, finding.next_limit
    useless = [f"raising {knob}" for knob in gain.no_gain_from] if gain else []
    is_open = finding.cause in (Cause.HEALTHY, Cause.UNDETERMINED)
    return Card(
        f"{lead}{finding.cause}: {finding.summary}",
        entries(
            ("Replicas", [describe_replicas(finding)]),
            ("Next step" if is_open else "Fix", [finding.fix]),
            ("Command", [finding.command]),
            ("Predicted gain", [gain.summary] if gain else []),
            ("Confidence", [f"{finding.confidence}: {finding.basis}"]),
            ("Evidence", finding.evidence),
            ("Prefix cache", [finding.prefix_cache.summary] if finding.prefix_cache else []),
            ("Where the time goes", describe_breakdown(finding)),
            ("Assuming", gain.assumptions if gain else []),
            ("Will not help", useless),
            ("Ruled out", finding.ruled_out),
            ("To confirm", [finding.confirm]),
            ("Next limit", [f"{limit.cause}: {limit.summary}"] if limit else []),
            ("Where", [finding.at, describe_spans(finding)]),
        ),
        is_well=finding.cause is Cause.HEALTHY,
    )


def _recommendation(result: TuneResult, caption: str) -> list[Block]:
    tried = [result.caption * (result.caption != caption)]
    grounds = entries(
        ("Tried on", tried), ("Why", [result.reason]), ("Effect", [knob.summary for knob in result.knobs])
    )
    blocks: list[Block] = [Card(tuning.describe_choice(result), grounds, is_well=bool(result.recommended))]
    if finding := tuning.remaining_limit(result):
        blocks.append(finding_card(finding, "What still binds there is "))
    return blocks


def config_blocks(subject: Subject) -> list[Block]:
    config = tuning.titled_config(subject.tune) if subject.tune else []
    return [Code(f"For {title}", lines) for title, lines in config]
