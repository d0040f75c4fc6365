"""What is known of one model on one device. docs/formats.md describes the file."""

import functools
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import yaml
from msgspec import Meta, Struct

from batchscope.engine.models.checkpoint import PRESETS
from batchscope.engine.models.config import ModelConfig
from batchscope.errors import refuse_newer_format
from batchscope.perf.roofline import Step
from batchscope.records.bench import PeakRates
from batchscope.records.choices import Dtype, Quant
from batchscope.records.output_file import replacing
from batchscope.records.settings import Positive
from batchscope.records.validation import read_yaml

PROFILE_VERSION = 1
SHIPPED = {path.stem: path for path in (Path(__file__).parents[1] / "profiles").glob("*.yaml")}
_MOST_STEPS = 2000

Size = Annotated[float, Meta(gt=0, le=1e9)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Whole = Annotated[int, Meta(ge=0, le=2**40)]


class MeasuredStep(Struct, frozen=True, omit_defaults=True):
    requests: Positive
    new_tokens: Positive  # for each request
    context: Positive  # for each request, the new tokens included
    ms: Size  # the device's
    decodes: Whole = 0  # more requests in the same step, with one new token each
    decode_context: Whole = 0
    prefixes: Whole = 0  # that the requests with one new token share
    prefix_tokens: Whole = 0
    graph_rows: Whole = 0  # 0 for an eager step
    host_ms: Size | None = None  # all the host's work for the step
    idle_ms: Amount | None = None  # what the step takes beyond `ms` without overlap
    waits_for_host: bool = False  # so `ms` says nothing of the device

    def __post_init__(self) -> None:
        if self.context < self.new_tokens:
            raise ValueError("context includes new_tokens, so it cannot be smaller")

    @property
    def step(self) -> Step:
        step = Step(
            decodes=self.decodes,
            kv_tokens=self.decodes * self.decode_context,
            yields=self.decodes + self.requests,
            graph_rows=self.graph_rows,
        )
        if self.new_tokens == 1:
            step.decodes += self.requests
            step.kv_tokens += self.requests * self.context
        else:
            step.add_prompts(self.requests, self.new_tokens, self.context)
        step.reread_kv_tokens = max(0, step.decodes - self.prefixes) * self.prefix_tokens
        return step


class StepMemory(Struct, frozen=True):
    """What the largest step takes, without CUDA graphs."""

    tokens: Positive
    requests: Positive
    gib: Size


class Profile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It holds measurements, not coefficients, so that the model can improve without outdating profiles."""

    format_version: int
    device: str
    kind: Literal["cuda", "cpu"] = "cuda"
    model: str
    shape: ModelConfig | None = None  # a preset's is known
    dtype: Dtype = Dtype.BFLOAT16
    quant: Quant = Quant.NONE
    # Above 1 for an estimate: true step times may be this many times longer, or shorter.
    uncertainty: Annotated[float, Meta(ge=1, le=100)] = 1.0
    memory_gib: Size
    runtime_gib: Amount
    ceilings: PeakRates | None = None
    step_memory: list[StepMemory] = []
    steps: Annotated[list[MeasuredStep], Meta(min_length=2, max_length=_MOST_STEPS)]

    def __post_init__(self) -> None:
        if self.shape is None and self.model not in PRESETS:
            raise ValueError(f"A profile needs a shape, unless its model is {' or '.join(PRESETS)}")
        if sum(not step.waits_for_host for step in self.steps) < 2:
            raise ValueError("A profile needs two steps that do not wait for the host")

    @property
    def config(self) -> ModelConfig:
        return self.shape or PRESETS[self.model]

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype is Dtype.FLOAT32 else 2

    @property
    def has_graphs(self) -> bool:
        return any(step.graph_rows for step in self.steps)


@functools.cache
def _read_shipped(path: Path) -> Profile:
    """These need none of the guards for a user's file, which make it ten times slower to read."""
    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    return msgspec.convert(yaml.load(path.read_bytes(), loader), Profile)


def read_profile(path: Path) -> Profile:
    if path in SHIPPED.values():
        return _read_shipped(path)

    def check_version(data: object) -> object:
        if isinstance(data, dict) and isinstance(version := data.get("format_version"), int):
            refuse_newer_format("it", version, PROFILE_VERSION)  # before its new keys are called unknown
        return data

    return read_yaml(path, Profile, check_version)


def write_profile(profile: Profile, path: Path) -> None:
    data = msgspec.to_builtins(profile)
    text = yaml.safe_dump(data, sort_keys=False, default_flow_style=None, width=200)
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
