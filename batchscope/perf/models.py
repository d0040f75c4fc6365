"""Find a model's shape: by a name in models.yaml, or from its config.json."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import yaml

from batchscope.perf.config_json import parse_shape
from batchscope.perf.quantization import quantized
from batchscope.perf.shape import ModelShape
from batchscope.records.choices import Precision
from batchscope.records.model_files import find_config, is_local, read_json, read_modelopt

# Words that tell checkpoints of one shape apart: how they were tuned or quantized.
_TUNING = re.compile(r"meta|instruct|it|chat|base|thinking|hf|dynamic|block|quantized")
_DATE = re.compile(r"\d{4}")
_SIZE = re.compile(r"(?<![\d.])(?:\d+x)?\d+(?:\.\d+)?b(?![a-z])")
_LONGEST_NAME = 300
_PRECISIONS = {each.value: each for each in Precision} | {"fp4": Precision.NVFP4}
_PRECISIONS |= dict.fromkeys(("awq", "gptq", "w4a16"), Precision.INT4)


@functools.cache
def shipped_shapes() -> list[ModelShape]:
    text = Path(__file__).with_name("models.yaml").read_bytes()
    configs = yaml.load(text, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader)
    return [parse_shape(data, name) for key, data in configs.items() for name in (key, *data.get("also", ()))]


def shipped_shape(name: str) -> ModelShape | None:
    """By a hub id or a bare name. Another checkpoint of a shipped shape keeps the name that it was given."""
    words = [word for word in _words(name) if word not in _PRECISIONS]
    undated = (word for word in words if not _DATE.fullmatch(word))
    if (shape := _by_words().get(tuple(words)) or _by_words().get(tuple(undated))) is None:
        return None
    if "/" in name or not set(_all_words(name)) <= set(_all_words(shape.name)):
        shape = replace(shape, name=name if "/" in name else f"{shape.name.partition('/')[0]}/{name}")
    return _as_named(shape, name)


def nearest_name(text: str) -> str | None:
    """Of the shipped model with that name, or else that family and size, as a fine-tuned one has."""
    if len(text) > _LONGEST_NAME:
        return None
    words, plain = _words(text), text.lower()
    family = tuple(word for word in words if word not in _PRECISIONS)
    if family not in _by_words():
        sizes = _SIZE.findall(plain)
        alike = (key for key in _by_words() if sizes and _SIZE.findall("-".join(key)) == sizes)
        family = next((key for key in alike if key[0].rstrip("0123456789.") in plain), ())
    return "-".join([*family, *(word for word in words if word in _PRECISIONS)]) if family else None


def find_shape(name: str) -> ModelShape:
    """Only for a name that the user typed, as this may contact the hub."""
    if not is_local(name) and (shape := shipped_shape(name)):
        return shape
    path = find_config(name, ", ".join(shape.name.partition("/")[2] for shape in shipped_shapes()))
    shape = parse_shape(read_json(path), name)
    if shape.precision is not Precision.BF16:
        return shape
    config = read_modelopt(path)  # its file is not fetched from a hub. There the name says it
    return quantized(shape, config) if config else shape if is_local(name) else _as_named(shape, name)


def _as_named(shape: ModelShape, name: str) -> ModelShape:
    stated = (_PRECISIONS[word] for word in _words(name) if word in _PRECISIONS)
    return replace(shape, precision=next(stated, shape.precision))


@functools.cache
def _by_words() -> dict[tuple[str, ...], ModelShape]:
    return {tuple(_words(shape.name)): shape for shape in shipped_shapes()}


def _all_words(name: str) -> list[str]:
    return re.split(r"[-_ ]", name.lower().rstrip("/").rpartition("/")[2])


def _words(name: str) -> list[str]:
    return [word for word in _all_words(name) if not _TUNING.fullmatch(word)]
