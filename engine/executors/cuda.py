"""Run steps on an NVIDIA GPU.

A batch stays whole: with half of it on a second stream, so that attention overlaps matmuls, it is 6% slower.
Smaller chunks would put more decodes beside prompts, but a budget of 2,112 is 7% slower than one of 8,192.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchscope.engine.executors.cuda_attention import HEAD_SIZES, CudaAttention
from batchscope.engine.executors.cuda_graphs import Graphs, graph_layouts
from batchscope.engine.executors.cuda_inputs import HostInputs, Inputs, Layout
from batchscope.engine.executors.cuda_kernels import FusedKernels
from batchscope.engine.executors.graph_sizes import MOST_THIN_TOKENS, graphs_bytes
from batchscope.engine.executors.long_prompts import LongPrompts
from batchscope.engine.executors.sampler import sample
from batchscope.engine.executors.trial_steps import largest_step, trial_chunk, warm_up_steps
from batchscope.engine.kernels.attention import SpanBuffers
from batchscope.engine.kernels.attention_work import PROMPT_ROWS, Heads
from batchscope.engine.kernels.rope import LayerCache
from batchscope.engine.kernels.sampling import pick_tokens
from batchscope.engine.models.checkpoint import Checkpoint
from batchscope.engine.models.config import ModelConfig
from batchscope.engine.models.fp8 import FP8
from batchscope.engine.models.kernels import Kernels, Model, Reach, TorchKernels
from batchscope.engine.models.llama import Llama
from batchscope.engine.models.weights import load_llama
from batchscope.engine.scheduling.batch import Batch
from batchscope.engine.scheduling.memory import GPU_KV_FRACTION, largest_step_tokens, plan_memory
from batchscope.engine.scheduling.plan import StepPlan, StepResult
from batchscope.engine.scheduling.request import Sampling
from batchscope.errors import DoesNotFit, InputError
from batchscope.records.choices import Dtype, Quant
from batchscope.records.settings import EngineSettings

_WARM_UP_CONTEXT_TOKENS = 8192


@dataclass(slots=True)
class PendingStep:
    tokens_host: Tensor
    begun: torch.Event
    done: torch.Event
    graph_rows: int | None


@torch.inference_mode()
def load_model(checkpoint: Checkpoint, settings: EngineSettings) -> Llama:
    dtype, device, _ = placement(settings)
    config, is_fp8 = checkpoint.config, settings.quant is Quant.FP8
    kernels: Kernels = (
        FusedKernels(config.rms_norm_eps, dtype, device) if settings.fusion else TorchKernels(config)
    )
    return load_llama(checkpoint, kernels, dtype, device, is_fp8=is_fp8)


def placement(settings: EngineSettings) -> tuple[torch.dtype, torch.device, int]:
    """The weights' type and device, and the bytes that are free there."""
    return getattr(torch, _choose_dtype(settings.dtype)), torch.device("cuda"), torch.cuda.mem_get_info()[0]


class CudaExecutor:
    @torch.inference_mode()
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, model: Model | None = None) -> None:
        checkpoint = replace(checkpoint, config=as_served(checkpoint.name, checkpoint.config, settings))
        self._model = model or load_model(checkpoint, settings)
        config = self._config = checkpoint.config
        self.dtype = _choose_dtype(settings.dtype)
        self.device_name = torch.cuda.get_device_name()
        device, dtype, is_fp8 = torch.device("cuda"), getattr(torch, self.dtype), settings.quant is Quant.FP8
        self._torch_dtype, self._kv_dtype = dtype, FP8 if is_fp8 else dtype
        self._tokens_per_block = settings.tokens_per_block
        key_bytes = config.num_kv_heads * config.head_size * self._kv_dtype.itemsize
        heads = self._heads = Heads(config.num_heads // config.num_kv_heads, key_bytes)
        self._pick_tokens = pick_tokens if settings.fusion else None
        step_tokens = largest_step_tokens(settings, config.max_seq_len)
        step_requests = min(settings.max_batch_size, step_tokens)
        has_graphs = settings.cuda_graphs and (settings.fusion or not config.routing)
        layouts = graph_layouts(step_requests, step_tokens, heads) if has_graphs else []
        self.max_graph_batch_size = step_requests if layouts else 0
        self._graphs: Graphs | None = None
        self._reaches = self._model.reaches
        self._shares = not any(reach.window for reach in self._reaches)

        try:
            # Each id gives itself, and a negative one a token of the last step, which are kept at the end.
            self._token_table = torch.arange(config.vocab_size + step_requests, device=device)
            self._buffers = SpanBuffers.allocate(heads, config.num_kv_heads, config.head_size, device)
            # FlashInfer is planned once a step, for one scale and window.
            is_plain = set(self._reaches) == {Reach()}
            self._long_prompts = (
                LongPrompts(config, dtype, heads.extra_spans, is_fp8=is_fp8) if is_plain else None
            )
            self._caches = self._allocate_kv_cache(num_blocks=1)
            largest = largest_step(step_tokens, step_requests, settings.tokens_per_block)
            step_bytes = self._profile(largest)
            if layouts:
                step_bytes += graphs_bytes(config, step_requests, step_tokens, dtype.itemsize)
            free_bytes, total_bytes = torch.cuda.mem_get_info()
            self.memory = plan_memory(
                settings,
                default_fraction=GPU_KV_FRACTION,
                kv_bytes_per_token=config.kv_values_per_token * self._kv_dtype.itemsize,
                total_bytes=total_bytes,
                free_bytes=free_bytes,
                weights_bytes=config.weights_bytes(dtype.itemsize, is_fp8=is_fp8),
                step_bytes=step_bytes,
            )
            self._caches = self._allocate_kv_cache(self.memory.kv_blocks)
            self._warm_up(step_tokens, step_requests, layouts)
            self.collect(self.launch(largest))  # from here on the allocator holds what any step needs
        except torch.OutOfMemoryError as error:
            raise DoesNotFit(
                f"{self.device_name} ran out of memory while preparing for steps of {step_tokens:,} tokens. "
                "Lower --max-num-tokens, --max-batch-size or --kv-fraction."
            ) from error

    @torch.inference_mode()
    def logits(self, plan: StepPlan) -> Tensor:
        return self._run(self._prepare(plan))[0]

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> PendingStep:
        inputs = self._prepare(plan)
        begun, done = torch.Event("cuda", enable_timing=True), torch.Event("cuda", enable_timing=True)
        begun.record()
        logits, graph_rows = self._run(inputs)
        tokens = sample(logits, plan.yielding, self._pick_tokens)
        self._token_table[len(self._token_table) - len(tokens) :] = tokens
        tokens_host = tokens.to("cpu", non_blocking=True)
        done.record()
        return PendingStep(tokens_host, begun, done, graph_rows)

    def collect(self, step: PendingStep) -> StepResult:
        step.done.synchronize()
        return StepResult(step.tokens_host.tolist(), step.begun.elapsed_time(step.done), step.graph_rows)

    def _prepare(self, plan: StepPlan) -> HostInputs:
        batch = Batch.pack(plan, self._tokens_per_block)
        is_long = self._long_prompts is not None and self._long_prompts.takes(batch)
        return HostInputs.of(batch, self._heads, shares=self._shares, has_long_prompts=is_long)

    def _run(self, host: HostInputs) -> tuple[Tensor, int | None]:
        """The logits of the yielding rows, and the rows of the graph that ran."""
        if self._graphs and not host.has_long_prompts and (graph := self._graphs.find(host)):
            return self._model.logits(self._graphs.replay(graph, host)), graph.layout.rows
        return self._model.logits(self._run_eagerly(host)), None

    def _run_eagerly(self, host: HostInputs) -> Tensor:
        inputs = host.layout.views(host.pack(host.layout).to("cuda", non_blocking=True))
        if long_prompts := self._long_prompts if host.has_long_prompts else None:
            long_prompts.plan(host.batch, inputs.block_ids)
        return self._forward(inputs, inputs.yield_rows[: len(host.batch.yield_rows)], long_prompts)

    def _forward(
        self, inputs: Inputs, wanted: Tensor | None = None, long_prompts: LongPrompts | None = None
    ) -> Tensor:
        attention = CudaAttention(
            self._caches, self._reaches, self._buffers, self._torch_dtype, inputs, long_prompts
        )
        return self._model.forward(self._token_table[inputs.token_ids], inputs.positions, attention, wanted)

    def _warm_up(self, step_tokens: int, step_requests: int, layouts: list[Layout]) -> None:
        """Compile and capture now, so that no request waits for it."""
        longest = min(step_tokens, self._config.max_seq_len)
        for plan in warm_up_steps(longest, step_requests, self._tokens_per_block):
            self.collect(self.launch(plan))
        context = min(_WARM_UP_CONTEXT_TOKENS, self._config.max_seq_len)

        def chunk_of(tokens: int) -> StepPlan:
            return StepPlan(
                [], [trial_chunk(min(tokens, longest), context, self._tokens_per_block, Sampling())]
            )

        self.collect(self.launch(chunk_of(MOST_THIN_TOKENS)))  # more decodes than the batch limit allows
        if self._long_prompts:  # with contexts in their pages, and copied out
            for plan in (chunk_of(1), chunk_of(_WARM_UP_CONTEXT_TOKENS // 2)):
                batch = Batch.pack(plan, self._tokens_per_block)
                if self._long_prompts.can_read(batch):
                    self._run_eagerly(HostInputs.of(batch, self._heads, has_long_prompts=True))
        if layouts:
            self._graphs = Graphs(
                layouts, self._forward, self._model.hidden_row, rehearses=self._model.is_compiled
            )

    def _allocate_kv_cache(self, num_blocks: int) -> list[LayerCache]:
        config = self._config
        block = config.num_kv_heads, self._tokens_per_block, config.head_size
        shape = config.num_layers, 2, num_blocks, *block
        layers = torch.zeros(shape, dtype=self._kv_dtype, device="cuda")
        scales = self._model.kv_scales or [(1.0, 1.0)] * config.num_layers
        return [LayerCache(keys, values, *pair) for (keys, values), pair in zip(layers, scales, strict=True)]

    def _profile(self, plan: StepPlan) -> int:
        """The bytes that this step takes."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self.collect(self.launch(plan))
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()


def as_served(name: str, config: ModelConfig, settings: EngineSettings) -> ModelConfig:
    """Refuses what the kernels cannot run. Published fp8 that they cannot multiply is widened."""
    if config.head_size not in HEAD_SIZES:
        raise InputError(
            f"{name} has attention heads of size {config.head_size}; the CUDA executor "
            f"serves {', '.join(map(str, HEAD_SIZES))}. Use --device cpu."
        )
    if config.num_heads // config.num_kv_heads > PROMPT_ROWS:
        raise InputError(f"{name} has over {PROMPT_ROWS} query heads a KV head. Use --device cpu.")
    if config.routing and settings.fusion and (config.hidden_size % 32 or config.mlp_size % 32):
        raise InputError(f"The kernels for experts need widths that 32 divides, which {name} lacks.")
    obstacle = _fp8_obstacle(name, config, settings)
    if obstacle and settings.quant is Quant.FP8:
        raise InputError(obstacle)
    return replace(config, is_fp8=config.is_fp8 and not obstacle)


def _fp8_obstacle(name: str, config: ModelConfig, settings: EngineSettings) -> str | None:
    if torch.cuda.get_device_capability() < (8, 9):
        return f"{torch.cuda.get_device_name()} has no fp8 matmuls: they begin with Ada and Hopper."
    unit = 32 if config.is_fp8 else 16  # published scales may be by blocks, which take the experts' kernel
    if config.hidden_size % unit or config.mlp_size % unit:
        return f"--quant fp8 needs layer widths that {unit} divides, which {name} lacks."
    return None if settings.fusion else "--quant fp8 runs in the fused kernels alone. Drop --no-fusion."


def _choose_dtype(asked: Dtype) -> Dtype:
    if asked is Dtype.FLOAT32:
        raise InputError(
            "The CUDA executor has no float32 attention. Use --dtype bfloat16 or float16, or --device cpu."
        )
    return Dtype.BFLOAT16 if asked is Dtype.AUTO else asked
