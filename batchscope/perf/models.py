"""Find a model's shape: by a name in models.yaml, or from its config.json."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import yaml

from batchscope.perf.config_json import parse_shape
from batchscope.perf.shape import ModelShape
from batchscope.records.choices import Precision
from batchscope.records.model_files import find_config, is_local, read_json

# Words that tell checkpoints of one shape apart: how they were tuned, and when.
_TUNING = re.compile(r"meta|instruct|it|chat|base|thinking|hf|\d{4}|dynamic|block|quantized")
_PRECISIONS = {each.value: each for each in Precision} | {"fp4": Precision.NVFP4}
_PRECISIONS |= dict.fromkeys(("awq", "gptq", "w4a16"), Precision.INT4)


@functools.cache
def shipped_shapes() -> list[ModelShape]:
    text = Path(__file__).with_name("models.yaml").read_bytes()
    configs = yaml.load(text, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader)
    return [parse_shape(data, name) for key, data in configs.items() for name in (key, *data.get("also", ()))]


def shipped_shape(name: str) -> ModelShape | None:
    """By a hub id, a path or a bare name. A quantized copy keeps the name that it was given."""
    words = _words(name)
    stated = next((_PRECISIONS[word] for word in words if word in _PRECISIONS), None)
    family = [word for word in words if word not in _PRECISIONS]
    shape = next((shape for shape in shipped_shapes() if _words(shape.name) == family), None)
    if shape and ("/" in name or stated):
        return replace(shape, name=name, precision=stated or shape.precision)
    return shape


def find_shape(name: str) -> ModelShape:
    """Only for a name that the user typed, as this may contact the hub."""
    if not is_local(name) and (shape := shipped_shape(name)):
        return shape
    names = ", ".join(shape.name.partition("/")[2] for shape in shipped_shapes())
    return parse_shape(read_json(find_config(name, names)), name)


def _words(name: str) -> list[str]:
    words = re.split(r"[-_ ]", name.lower().rstrip("/").rpartition("/")[2])
    return [word for word in words if not _TUNING.fullmatch(word)]
