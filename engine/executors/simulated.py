"""Compute nothing, and take as long as a profile says that a step would."""

import bisect
from dataclasses import dataclass

from batchscope.engine.clock import Clock
from batchscope.engine.executors import graph_sizes
from batchscope.engine.kernels.attention_work import prompt_run_tokens
from batchscope.engine.scheduling.memory import (
    CPU_KV_FRACTION,
    GIB,
    GPU_KV_FRACTION,
    check_weights_fit,
    largest_step_tokens,
    plan_memory,
)
from batchscope.engine.scheduling.plan import StepPlan, StepResult
from batchscope.engine.simulator.device import SimulatedDevice
from batchscope.perf.roofline import Step
from batchscope.records.choices import Quant
from batchscope.records.settings import EngineSettings


@dataclass(slots=True)
class PendingStep:
    result: StepResult
    done_s: float
    shape: Step


class SimulatedExecutor:
    def __init__(self, device: SimulatedDevice, settings: EngineSettings, clock: Clock) -> None:
        config, profile, deployment = device.config, device.measured, device.time.deployment
        self.dtype, self._is_fp8 = device.dtype, device.quant is Quant.FP8
        self.device_name = f"simulated {device.name}" + " (estimated)" * (device.uncertainty > 1)
        self._vocab_size = config.vocab_size
        self._group = max(1, config.num_heads // config.num_kv_heads)
        self._time, self._clock = device.time, clock
        self._busy_until_s = 0.0
        self._last_tokens: list[int] = []

        tokens = largest_step_tokens(settings, config.max_seq_len)
        requests = min(settings.max_batch_size, tokens)
        largest_bytes, self.max_graph_batch_size = device.step_bytes(tokens, requests), 0
        if settings.cuda_graphs and profile.has_graphs:
            self.max_graph_batch_size = requests
            self._decode_rows = graph_sizes.decode_rows(requests)
            self._mixed_rows = graph_sizes.mixed_rows(tokens)
            largest_bytes += graph_sizes.graphs_bytes(config, requests, tokens, profile.value_bytes)
        weights_bytes = int(deployment.weights_bytes)
        room_bytes = int((deployment.card.memory_gib - profile.runtime_gib) * GIB)
        check_weights_fit(device.model, weights_bytes, room_bytes, device.name, "another --profile")
        self.memory = plan_memory(
            settings,
            default_fraction=CPU_KV_FRACTION if device.is_cpu else GPU_KV_FRACTION,
            kv_bytes_per_token=int(deployment.token_bytes),
            total_bytes=int(deployment.card.memory_gib * GIB),
            free_bytes=room_bytes - weights_bytes,
            weights_bytes=weights_bytes,
            step_bytes=largest_bytes,
        )

    def launch(self, plan: StepPlan) -> PendingStep:
        shape = _step_of(plan)
        if self.max_graph_batch_size:
            shape.graph_rows = self._graph_rows(plan, shape)
        # Counting up from the last token makes the output predictable, whatever the schedule was.
        before, size = self._last_tokens, self._vocab_size
        self._last_tokens = [
            ((before[token] if (token := sequence.tokens[-2]) < 0 else token) + 1) % size
            for sequence in plan.yielding  # each ends in the placeholder for this step's token
        ]
        return self._start(shape)

    def repeat(self, step: PendingStep) -> PendingStep:
        """Launch the same decodes again. Their tokens stand still until `count_up`."""
        step.shape.kv_tokens += step.shape.decodes
        return self._start(step.shape)

    def count_up(self, step: PendingStep, repeats: int) -> list[list[int]]:
        """Each sequence's tokens from the steps before `step`, the last of so many repeats."""
        firsts, size = self._last_tokens, self._vocab_size
        step.result.tokens = self._last_tokens = [(first + repeats) % size for first in firsts]
        runs = (range(first, first + repeats) for first in firsts)
        return [list(run) if run.stop <= size else [token % size for token in run] for run in runs]

    def _start(self, shape: Step) -> PendingStep:
        before_ms, after_ms = self._time.host_ms(shape)
        ready_s = self._clock.now_s() + before_ms / 1e3
        launched_s = ready_s + after_ms / 1e3
        if before_ms or after_ms:
            self._clock.sleep_until(launched_s)
        start_s = max(ready_s, self._busy_until_s)
        # A device cannot finish before the last kernel has been launched.
        device_ms = max(self._time.device_ms(shape), (launched_s - start_s) * 1e3)
        self._busy_until_s = start_s + device_ms / 1e3
        result = StepResult(self._last_tokens, device_ms, int(shape.graph_rows) or None)
        return PendingStep(result, self._busy_until_s, shape)

    def collect(self, step: PendingStep) -> StepResult:
        self._clock.sleep_until(step.done_s)
        return step.result

    def _graph_rows(self, plan: StepPlan, shape: Step) -> int:
        sizes = self._mixed_rows if shape.prompts else self._decode_rows
        index = bisect.bisect_left(sizes, shape.tokens)
        has_long_prompts = shape.prompts and graph_sizes.are_long_prompts(
            shape.prompt_pairs, shape.prompt_tokens, is_fp8=self._is_fp8
        )
        if index == len(sizes) or has_long_prompts:
            return 0
        if shape.prompts:
            run = max(1, prompt_run_tokens(self._group))
            items = sum(-((chunk.start - chunk.end) // run) for chunk in plan.context)
            return sizes[index] if items <= graph_sizes.most_prompt_items(sizes[index], self._group) else 0
        return sizes[index]


def _step_of(plan: StepPlan) -> Step:
    step = Step(
        decodes=len(plan.generation),
        kv_tokens=sum([chunk.end for chunk in plan.generation]),
        yields=len(plan.yielding),
    )
    if plan.generation:
        step.reread_kv_tokens = max(0, plan.reread_kv_tokens - plan.cached_tokens)
    for chunk in plan.context:
        step.add_prompts(1, chunk.end - chunk.start, chunk.end)
    return step
