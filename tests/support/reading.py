"""Read and diagnose text, as if it were a file named `log`."""

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.input_file import parse_lines
from batchscope.analysis.evidence.merge import merge


def read(*texts):
    return parse_lines("\n".join(texts).split("\n"), "log")


def only_log(*texts):
    (log,) = read(*texts).logs
    return log


def settings_of(*texts):
    """With the defaults of that server and version."""
    (log,) = merge(read(*texts).logs)
    return log.settings


def findings_of(*texts, clients=None):
    file = read(*texts)
    return diagnose(Evidence(file.logs, tables=file.tables, clients=clients))


def top(*texts, clients=None):
    return findings_of(*texts, clients=clients)[0]
