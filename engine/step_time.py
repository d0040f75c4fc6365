"""A profile's measured steps, and the step-time model fitted to them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from batchscope.errors import InputError, refuse_newer_format
from batchscope.records.bench import Ceilings
from batchscope.records.settings import Positive
from batchscope.records.validation import read_yaml

PROFILE_VERSION = 1
_SHIPPED = Path(__file__).parent / "profiles"
# A matmul costs about the same up to a hundred-odd tokens, while reading the weights bounds it, and grows
# linearly from a few hundred. Each span between these has a slope of its own.
_KNEES_TOKENS = (0, 128, 256, 512)

Size = Annotated[float, Meta(gt=0, le=1e9)]


class MeasuredStep(Struct, frozen=True):
    requests: Positive
    new_tokens: Positive  # for each request
    context: Positive  # for each request, the new tokens included
    ms: Size


class Profile(Struct, frozen=True, kw_only=True):
    """It holds measurements, not coefficients, so that the model can improve without outdating profiles."""

    format_version: int
    device: str
    model: str
    memory_gib: Size
    runtime_gib: Size
    steps: Annotated[list[MeasuredStep], Meta(min_length=2)]
    ceilings: Ceilings | None = None


def load_profile(name: str) -> Profile:
    shipped = {path.stem: path for path in _SHIPPED.glob("*.yaml")}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"--profile {name} is neither a file nor one of: {', '.join(sorted(shipped))}.")
    profile = read_yaml(path, Profile)
    refuse_newer_format(path, profile.format_version, PROFILE_VERSION)
    return profile


class StepTimeModel:
    def __init__(self, steps: list[MeasuredStep]) -> None:
        terms = np.array([_terms([(s.new_tokens, s.context)] * s.requests) for s in steps], dtype=float)
        terms /= np.array([step.ms for step in steps])[:, None]  # so that the error is relative
        scale = np.maximum(terms.max(axis=0), 1e-12)
        kept = np.ones(terms.shape[1], dtype=bool)
        while True:  # a negative cost would make more work take less time: drop that term and fit again
            costs = np.zeros(len(kept))
            costs[kept] = np.linalg.lstsq((terms / scale)[:, kept], np.ones(len(steps)), rcond=None)[0]
            if costs.min() >= 0:
                break
            kept[costs.argmin()] = False
        self._costs_ms: list[float] = (costs / scale).tolist()

    def step_ms(self, requests: Iterable[tuple[int, int]]) -> float:
        """`requests` gives each one's new tokens and its context, the new tokens included."""
        return sum(cost * term for cost, term in zip(self._costs_ms, _terms(requests), strict=True))


def _terms(requests: Iterable[tuple[int, int]]) -> list[float]:
    count = tokens = kv_tokens_read = 0
    attended_pairs = 0.0
    for new_tokens, context in requests:
        count += 1
        tokens += new_tokens
        kv_tokens_read += context
        attended_pairs += (new_tokens - 1) * (context - new_tokens / 2)
    tops = (*_KNEES_TOKENS[1:], tokens)
    spans = [max(0, min(tokens, top) - knee) for knee, top in zip(_KNEES_TOKENS, tops, strict=True)]
    return [1, *spans, count, kv_tokens_read, attended_pairs]
