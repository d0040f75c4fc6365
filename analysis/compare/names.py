"""Name each run of a comparison by the settings that tell it from the others."""

from batchscope.analysis.compare.differences import differing_settings
from batchscope.analysis.report.settings import FOLLOWING, describe
from batchscope.analysis.report.subject import Subject, Value

_INCIDENTAL = {"seed", "requests", "duration", "warmup"}
_LEADING = ("server", "model", "device")  # many defaults change with one of these
_MOST_SETTINGS = 2
_LONGEST_NAME = 40  # a line of a phone
_BETWEEN_STARTS = 1.05  # a pool's size varies by itself


def by_settings(runs: list[Subject]) -> list[str] | None:
    """None where a short name would tell only a part of the difference, or none of it."""
    differing = differing_settings(runs)
    keys = [key for key in differing if key not in (*_INCIDENTAL, *FOLLOWING)]
    keys = keys or [key for key in FOLLOWING if _is_far_apart(differing.get(key, []))][:1]
    if len(keys) > _MOST_SETTINGS:
        keys = [key for key in _LEADING if key in keys][:_MOST_SETTINGS]
    if any(x is None for key in keys for x in differing[key]):
        return None
    names = [" ".join(f"{key}={describe(differing[key][n])}" for key in keys) for n in range(len(runs))]
    return names if len(set(names)) == len(runs) and max(map(len, names)) <= _LONGEST_NAME else None


def against(name: str, baseline: str) -> str:
    """A setting that names both is said once."""
    setting = name.partition("=")[0] + "="
    return f"{name} against {baseline.removeprefix(setting) if baseline.count('=') == 1 else baseline}"


def _is_far_apart(values: list[Value | None]) -> bool:
    counts = [value if isinstance(value, int | float) else 0 for value in values]
    return bool(counts) and max(counts) > _BETWEEN_STARTS * min(counts)
