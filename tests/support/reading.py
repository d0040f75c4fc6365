"""Read and diagnose text, as if it were a file named `log`."""

from batchscope.analysis.diagnosis import Evidence, diagnose
from batchscope.analysis.merge import merge
from batchscope.analysis.readers.input_file import parse_lines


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
    return diagnose(Evidence(file.logs, tables=file.series, clients=clients))


def top(*texts, clients=None):
    return findings_of(*texts, clients=clients)[0]
