"""A vLLM worker that sleeps: STANDIN_STEP_MS, and STANDIN_TOKEN_MS for each token in the step.

Its memory is that of Llama-3.1-8B: 18 GiB of weights and activations, and 128 KiB of KV for each token.
With STANDIN_HANG_AFTER=N, step N never ends.
"""

import os
import time

import torch
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.metrics.stats import SchedulerIterationDetails
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase
from vllm_standin import CARD_BYTES

STEP_MS = float(os.environ.get("STANDIN_STEP_MS", 20))
TOKEN_MS = float(os.environ.get("STANDIN_TOKEN_MS", 0.1))
HANG_AFTER = int(os.environ.get("STANDIN_HANG_AFTER", -1))
MODEL_BYTES = 18 * 2**30
TOKEN = 260  # " the" in SmolLM2's vocabulary


class Pending(AsyncModelRunnerOutput):
    """A step's output, which is ready when the card would have finished."""

    def __init__(self, output, ready_at):
        self.output, self.ready_at = output, ready_at

    def get_output(self):
        time.sleep(max(0, self.ready_at - time.monotonic()))
        return self.output

    def get_kv_connector_output(self):
        return None


class Worker(WorkerBase):
    def init_device(self):
        self.prefill_lengths = {}
        self.busy_until = 0.0
        self.steps = 0

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=8, head_size=128, dtype=torch.bfloat16
        )
        return {
            f"model.layers.{i}.self_attn.attn": FullAttentionManager.layer_config(spec) for i in range(32)
        }

    def get_supported_kv_cache_layouts(self):
        return [layout.name for layout in get_supported_kv_cache_layouts([])]

    def determine_available_memory(self):
        cache = self.cache_config
        return (
            cache.kv_cache_memory_bytes
            or int(CARD_BYTES * cache.resolved_gpu_memory_utilization) - MODEL_BYTES
        )

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, step):
        for request in step.finished_req_ids:
            self.prefill_lengths.pop(request, None)
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:  # a preempted request comes back as a new one
            self.prefill_lengths[new.req_id] = len(new.prefill_token_ids)
            computed[new.req_id] = new.num_computed_tokens
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT

        scheduled = step.num_scheduled_tokens
        output = ModelRunnerOutput(
            req_ids=list(scheduled),
            sampled_token_ids=[
                [TOKEN] if computed[r] + n >= self.prefill_lengths[r] else [] for r, n in scheduled.items()
            ],
        )
        ms = STEP_MS + TOKEN_MS * step.total_num_scheduled_tokens
        if self.vllm_config.gpu_iteration_timing:
            counts = (
                "num_ctx_requests",
                "num_ctx_tokens",
                "num_generation_requests",
                "num_generation_tokens",
            )
            details = {name: getattr(step.iteration_details, name) for name in counts}
            output.iteration_records = [
                SchedulerIterationDetails(iteration_index=self.steps, elapsed_ms=ms, **details)
            ]
        self.steps += 1
        self.busy_until = max(self.busy_until, time.monotonic()) + (
            1e6 if self.steps == HANG_AFTER else ms / 1000
        )
        self.pending = Pending(output, self.busy_until)
        return None  # sample_tokens follows

    def sample_tokens(self, grammar_output):
        return self.pending

    def add_lora(self, lora_request):
        return True

    def _nothing(self, *args, **kwargs):
        pass

    load_model = initialize_from_config = update_max_model_len = reset_encoder_cache = execute_dummy_batch = (
        _nothing
    )
