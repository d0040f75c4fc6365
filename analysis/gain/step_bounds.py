"""The least and the most time that a step of another batch could take.

A step costs a fixed time, a time for each request's KV, and a time for each token. At best the tokens' time
hides behind the fixed time, which is for reading the weights. At worst prompts come in waves, and it adds.
Measured steps give each cost; where they cannot, a span that holds for GPUs does, and is said to.
"""

from dataclasses import dataclass
from typing import NamedTuple

from batchscope.analysis.gain.pace import Pace

# The tokens whose matmuls take as long as reading the weights: about a card's FLOP/s over its bytes/s,
# and more where launches or links between cards make up much of the fixed time.
_KNEE_TOKENS = 100, 800
# The KV tokens that take as many bytes as the weights: from a 7B model without grouped heads to a 70B with.
_KV_TOKENS_PER_WEIGHTS = 25_000, 450_000
_USUAL_CONTEXT_TOKENS = 1000
_MOST_PROMPT_RATIO = 4
_TIMING_ERROR = 0.01
_PAST_THE_KNEE = 1.5  # times the fixed time
_STILL_CONVEX = 1.2  # a token's cost may yet rise by this much, beyond the largest step seen


class _Costs(NamedTuple):
    """In fixed times."""

    token: float
    request: float


@dataclass(frozen=True)
class StepBounds:
    pace: Pace

    def fastest_ms(self, batch: float, prompt_ratio: float | None = None) -> float:
        pace, costs = self.pace, self._least_costs()

        def steps(size: float, ratio: float) -> float:
            return max(1, costs.token * size * (1 + ratio)) + costs.request * size

        usual = pace.prompt_ratio or 0
        seen_ms = self._fixed_ms or (pace.decode.ms if pace.decode else pace.step_ms)
        fixed_ms = min(seen_ms, pace.step_ms / steps(pace.batch, usual))
        return fixed_ms * steps(batch, usual if prompt_ratio is None else prompt_ratio)

    def slowest_ms(self, batch: float) -> float:
        pace, costs = self.pace, self._most_costs()
        ratio = _MOST_PROMPT_RATIO if pace.prompt_ratio is None else pace.prompt_ratio

        def steps(size: float) -> float:
            matmuls = max(0, costs.token * size - 0.5) + costs.token * size * ratio
            return 1 + matmuls + costs.request * size

        if self._fixed_ms is None:
            return pace.step_ms * steps(batch) / steps(pace.batch)
        if pace.decode or pace.prefill or pace.light is None:
            return self._fixed_ms * steps(batch) + self._unexplained_ms(steps(pace.batch))
        # With mean steps alone, their growth so far may also go on.
        rise_ms = max(0, pace.step_ms - pace.light.ms) + _TIMING_ERROR * pace.step_ms
        line_ms = pace.step_ms + rise_ms * (batch - pace.batch) / (pace.batch - pace.light.size)
        return max(line_ms, pace.step_ms + self._fixed_ms * (steps(batch) - steps(pace.batch)))

    def describe(self) -> list[str]:
        pace = self.pace
        known = [f"{pace.step_ms:,.1f} ms at a batch of {round(pace.batch, 1):,g}"]
        if pace.light:
            known.append(f"{pace.light.ms:,.1f} ms at {pace.light.size:,.0f}")
        if pace.prefill:
            known.append(f"{pace.prefill.ms:,.1f} ms for a prefill of {pace.prefill.size:,.0f} tokens")
        said = [f"steps grow from those measured: {', '.join(known)}"]
        if pace.prefill is None or pace.prefill.ms < _PAST_THE_KNEE * (self._fixed_ms or 0):
            least, most = _KNEE_TOKENS
            said.append(f"as on a GPU, {least} to {most} more tokens double a step's time")
        if pace.prompt_ratio is None:
            said.append(f"prompts are at most {_MOST_PROMPT_RATIO} times as long as replies")
        return said

    @property
    def _fixed_ms(self) -> float | None:
        pace = self.pace
        if pace.light is None and not (pace.decode and pace.decode.size < 2):
            return None
        return min([pace.step_ms, *(step.ms for step in (pace.light, pace.decode) if step)])

    def _unexplained_ms(self, modelled_steps: float) -> float:
        return max(0.0, self.pace.step_ms - (self._fixed_ms or 0) * modelled_steps)

    def _least_costs(self) -> _Costs:
        request = self._context_tokens / _KV_TOKENS_PER_WEIGHTS[1]
        if (slope := self._decode_slope(-1)) is not None:
            # Part of that slope is the matmuls', and on a CPU nearly all.
            request = min(slope / 2, self._context_tokens / _KV_TOKENS_PER_WEIGHTS[0])
        token = self._token_slope()
        return _Costs(1 / _KNEE_TOKENS[1] if token is None else token, request)

    def _most_costs(self) -> _Costs:
        request, prefill = self._decode_slope(1), self.pace.prefill
        request = self._context_tokens / _KV_TOKENS_PER_WEIGHTS[0] if request is None else request
        token = max(1 / _KNEE_TOKENS[0], _STILL_CONVEX * (self._token_slope() or 0))
        if prefill and self._fixed_ms:  # two such steps would do, so a larger one costs no more a token
            token = min(token, prefill.ms / self._fixed_ms / prefill.size)
        return _Costs(token, request)

    @property
    def _context_tokens(self) -> float:
        return self.pace.context_tokens or _USUAL_CONTEXT_TOKENS

    def _decode_slope(self, error_sign: int) -> float | None:
        light, decode = self.pace.light, self.pace.decode
        if not (light and decode and self._fixed_ms) or decode.size < light.size + 0.5:
            return None
        rise = max(0, decode.ms / self._fixed_ms - 1) + error_sign * _TIMING_ERROR
        return max(0, rise) / (decode.size - light.size)

    def _token_slope(self) -> float | None:
        """What a token added to the largest prefill's time."""
        pace, prefill = self.pace, self.pace.prefill
        if prefill is None or (fixed_ms := self._fixed_ms or (pace.decode and pace.decode.ms)) is None:
            return None
        decodes = (self._decode_slope(1) or 0) * prefill.decodes
        return max(0, prefill.ms / fixed_ms - 1 - decodes) / prefill.size
