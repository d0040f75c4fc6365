"""Compute nothing, and take as long as a profile says that a step would."""

from dataclasses import dataclass

from batchscope.engine.clock import Clock
from batchscope.engine.memory import GIB, GPU_KV_FRACTION, largest_step_tokens, plan_memory
from batchscope.engine.models.config import ModelConfig
from batchscope.engine.plan import StepPlan, StepResult
from batchscope.engine.step_time import Profile, StepTimeModel
from batchscope.records.choices import Dtype
from batchscope.records.settings import EngineSettings

_BYTES_PER_VALUE = 2


@dataclass(slots=True)
class PendingStep:
    result: StepResult
    done_s: float


class SimulatedExecutor:
    dtype = Dtype.BFLOAT16
    max_graph_batch_size = 0

    def __init__(self, config: ModelConfig, profile: Profile, settings: EngineSettings, clock: Clock) -> None:
        self.device_name = f"simulated {profile.device}"
        self._vocab_size = config.vocab_size
        self._times = StepTimeModel(profile.steps)
        self._clock = clock
        self._busy_until_s = 0.0
        self._last_tokens: list[int] = []
        weights_bytes = config.num_parameters * _BYTES_PER_VALUE
        step_tokens = largest_step_tokens(settings, config.max_seq_len)
        self.memory = plan_memory(
            settings,
            default_fraction=GPU_KV_FRACTION,
            kv_bytes_per_token=config.kv_values_per_token * _BYTES_PER_VALUE,
            total_bytes=int(profile.memory_gib * GIB),
            free_bytes=int((profile.memory_gib - profile.runtime_gib) * GIB) - weights_bytes,
            weights_bytes=weights_bytes,
            step_bytes=config.step_values(step_tokens, settings.max_batch_size) * _BYTES_PER_VALUE,
        )

    def launch(self, plan: StepPlan) -> PendingStep:
        start_s = max(self._clock.now_s(), self._busy_until_s)
        step_ms = self._times.step_ms((chunk.end - chunk.start, chunk.end) for chunk in plan.chunks)
        self._busy_until_s = start_s + step_ms / 1e3
        # Counting up from the last token makes the output predictable, whatever the schedule was.
        inputs = [chunk.sequence.tokens[chunk.end - 1] for chunk in plan.chunks if chunk.yields_token]
        before, vocab_size = self._last_tokens, self._vocab_size
        self._last_tokens = [((before[token] if token < 0 else token) + 1) % vocab_size for token in inputs]
        return PendingStep(StepResult(self._last_tokens, step_ms), self._busy_until_s)

    def collect(self, step: PendingStep) -> StepResult:
        self._clock.sleep_until(step.done_s)
        return step.result
