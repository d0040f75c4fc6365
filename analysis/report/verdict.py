"""The conclusions that open a report."""

from batchscope.analysis.report import tuning
from batchscope.analysis.report.blocks import Block, Card, Code, Paragraph, entries
from batchscope.analysis.report.fleet import describe_replicas
from batchscope.analysis.report.plain_words import what_is_wrong, what_it_gives
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.report.terminal import describe_breakdown, describe_spans
from batchscope.analysis.report.terms import COMMAND
from batchscope.analysis.stats.amounts import amount
from batchscope.records.finding import Cause, Finding
from batchscope.records.tune import TuneResult


def opening(subject: Subject) -> list[Block]:
    blocks: list[Block] = []
    if subject.simulated:
        which = "This run is" if any(each.simulated for each in subject.findings) else "The tune's trials are"
        blocks.append(Paragraph(f"{which} simulated: no model ran.", True))
    blocks += [
        finding_card(each, measured=subject.caption * (not n)) for n, each in enumerate(subject.findings)
    ]
    blocks += [Paragraph(subject.search_summary)] if subject.search_summary else []
    return blocks + (_recommendation(subject.tune) if subject.tune else [])


def finding_card(finding: Finding, lead: str = "", measured: str = "") -> Card:
    gain, limit = finding.predicted_gain, finding.next_limit
    useless = [f"raising {knob}" for knob in gain.no_gain_from] if gain else []
    is_open = finding.cause in (Cause.HEALTHY, Cause.UNDETERMINED)
    return Card(
        what_is_wrong(finding, lead),
        entries(
            ("What was seen", [finding.summary]),
            ("On", [describe_replicas(finding)]),
            ("What to do" if is_open else "What to change", [finding.fix]),
            ("What it will give", [what_it_gives(gain)] if gain else []),
        ),
        entries(
            (COMMAND, [finding.command]),
            ("Measured", [measured]),
            ("Cause", [finding.cause]),
            ("Confidence", [f"{finding.confidence}: {finding.basis}"]),
            ("Evidence", finding.evidence),
            ("Prefix cache", [finding.prefix_cache.summary] if finding.prefix_cache else []),
            ("Where the time goes", describe_breakdown(finding)),
            ("Predicted gain", [gain.summary] if gain and not gain.missing else []),
            ("Assuming", gain.assumptions if gain else []),
            ("Will not help", useless),
            ("Ruled out", finding.ruled_out),
            ("To confirm", [finding.confirm]),
            ("Next limit", [f"{limit.cause}: {limit.summary}"] if limit else []),
            ("Where", [finding.at, describe_spans(finding)]),
        ),
        is_well=finding.cause is Cause.HEALTHY,
    )


def _recommendation(result: TuneResult) -> list[Block]:
    answer = entries(("What it will give", [_describe_chosen(result)]), ("Why", [result.reason]))
    grounds = entries(("Tried on", [result.caption]), ("Effect", [knob.summary for knob in result.knobs]))
    blocks: list[Block] = [Card(tuning.describe_choice(result), answer, grounds, bool(result.recommended))]
    if finding := tuning.remaining_limit(result):
        blocks.append(finding_card(finding, "With that setting, "))
    return blocks


def _describe_chosen(result: TuneResult) -> str | None:
    trials = [each.measured for each in result.verified] + result.trials
    if not (chosen := next((trial for trial in trials if trial.settings == result.recommended), None)):
        return None
    waits = ((chosen.ttft_ms.p50, "to the first token"), (chosen.itl_ms.p50, "between tokens"))
    medians = " and ".join(f"{amount(ms)} ms {name}" for ms, name in waits if ms)
    return f"{amount(chosen.output_tokens_per_s)} tokens/s" + f", with a median of {medians}" * bool(medians)


def config_blocks(subject: Subject) -> list[Block]:
    config = tuning.titled_config(subject.tune) if subject.tune else []
    return [Code(f"For {title}", lines) for title, lines in config]
