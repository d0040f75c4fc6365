"""A trial's settings as each server spells them."""

from batchscope.analysis.servers import KNOWN
from batchscope.records.tune import KNOBS, Trial


def config_lines(trial: Trial, knobs: list[str]) -> dict[str, list[str]]:
    """Only the swept settings, and chunking: a budget means another thing without it."""
    if not (values := {knob: trial.settings.given[knob] for knob in knobs if knob in KNOBS}):
        return {}
    if trial.engine and "max_num_tokens" in values:
        values["chunked_prefill"] = trial.engine.chunked_prefill
    return {server.kind: server.export(values, trial.engine) for server in KNOWN if server.export}
