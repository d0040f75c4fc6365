"""A swept setting's value in words."""

from batchscope.records.tune import Trial, Value


def describe_value(knob: str, value: Value) -> str:
    if (knob, value) == ("max_kv_tokens", 0):
        return "no cap"
    return f"{value:,}" if isinstance(value, int) else str(value) or "left out"


def value_of(knob: str, trial: Trial) -> str:
    return describe_value(knob, trial.settings.given[knob])
