"""The memory that the engine's largest step takes."""

import numpy as np

from batchscope.engine.scheduling.memory import GIB
from batchscope.engine.simulator.profile import Profile

_TERMS = 3


def step_bytes(profile: Profile, tokens: int, requests: int) -> int:
    """Without measurements, the model's shape gives it."""
    if not (points := profile.step_memory):
        return profile.config.step_values(tokens, requests) * profile.value_bytes
    from scipy.optimize import nnls

    # The logits and the layers' activations take memory in turn, and the longest steps show the latter alone.
    points, layers_gib = sorted(points, key=lambda point: point.tokens), 0.0
    if len(points) > _TERMS + 1 and (last := points[-1]).tokens > (before := points[-2]).tokens:
        slope_gib = (last.gib - before.gib) / (last.tokens - before.tokens)
        points, layers_gib = points[:-1], last.gib + slope_gib * (tokens - last.tokens)
    terms = [np.array([1, point.tokens, point.requests]) / point.gib for point in points]
    costs_gib = nnls(terms, np.ones(len(points)))[0]
    return int(GIB * max(layers_gib, costs_gib @ (1, tokens, min(tokens, requests))))
