"""Run steps on an NVIDIA GPU, through FlashInfer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchscope.engine.executors.batch import Batch
from batchscope.engine.executors.cuda_attention import (
    BACKEND,
    HEAD_SIZES,
    FlashInferAttention,
    FlashInferKernels,
    allocate_workspace,
    pin,
)
from batchscope.engine.executors.cuda_graphs import DecodeGraphs, bucket_sizes
from batchscope.engine.executors.flashinfer_setup import flashinfer
from batchscope.engine.executors.sampler import sample
from batchscope.engine.memory import GPU_KV_FRACTION, largest_step_tokens, plan_memory
from batchscope.engine.models.checkpoint import Checkpoint
from batchscope.engine.models.weights import load_llama
from batchscope.engine.plan import Chunk, StepPlan, StepResult
from batchscope.engine.request import Request, Sampling, Sequence
from batchscope.errors import InputError
from batchscope.records.choices import Dtype
from batchscope.records.iteration import Limit
from batchscope.records.settings import EngineSettings

_DRIVER_BYTES_PER_GRAPH = 8 << 20  # kept outside PyTorch's allocator, where no profile sees it


@dataclass(slots=True)
class PendingStep:
    tokens_host: Tensor
    done: torch.Event
    graph_batch_size: int | None


class CudaExecutor:
    @torch.inference_mode()
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        config = self._config = checkpoint.config
        self.dtype = _choose_dtype(settings.dtype)
        if config.head_size not in HEAD_SIZES:
            raise InputError(
                f"{checkpoint.name} has attention heads of size {config.head_size}; the CUDA executor "
                f"serves {', '.join(map(str, HEAD_SIZES))}. Use --device cpu."
            )
        self.device_name = torch.cuda.get_device_name()
        self._tokens_per_block = settings.tokens_per_block
        self._torch_dtype = getattr(torch, self.dtype)
        step_tokens = largest_step_tokens(settings, config.max_seq_len)
        step_requests = min(settings.max_batch_size, step_tokens)
        buckets = bucket_sizes(step_requests) if settings.cuda_graphs else []
        self.max_graph_batch_size = max(buckets, default=0)
        self._graphs: DecodeGraphs | None = None
        self._planned = torch.Event("cuda")

        free_bytes, total_bytes = torch.cuda.mem_get_info()
        self._model = load_llama(
            checkpoint, FlashInferKernels(), self._torch_dtype, torch.device("cuda"), free_bytes
        )
        try:
            workspace = allocate_workspace(config, self.max_graph_batch_size)
            self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=BACKEND)
            self._kv_cache = self._allocate_kv_cache(num_blocks=1)
            step_bytes = self._profile(step_tokens, step_requests)
            if buckets:
                step_bytes += config.step_values(buckets[-1], 0) * self._torch_dtype.itemsize
                step_bytes += len(buckets) * _DRIVER_BYTES_PER_GRAPH
            self.memory = plan_memory(
                settings,
                default_fraction=GPU_KV_FRACTION,
                kv_bytes_per_token=config.kv_values_per_token * self._torch_dtype.itemsize,
                total_bytes=total_bytes,
                free_bytes=torch.cuda.mem_get_info()[0],
                weights_bytes=config.num_parameters * self._torch_dtype.itemsize,
                step_bytes=step_bytes,
            )
            scratch_block = self.memory.kv_blocks
            self._kv_cache = self._allocate_kv_cache(scratch_block + 1)
            if buckets:
                self._graphs = DecodeGraphs(self._model, self._kv_cache, workspace, buckets, scratch_block)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{self.device_name} ran out of memory while preparing for steps of {step_tokens:,} tokens. "
                "Lower --max-num-tokens, --max-batch-size or --kv-fraction."
            ) from error

    @torch.inference_mode()
    def logits(self, plan: StepPlan) -> Tensor:
        batch = Batch.pack(plan.chunks, self._tokens_per_block)
        # FlashInfer plans through its own pinned buffer, which the last step's copy may still be reading.
        self._planned.synchronize()
        if self._graphs and self._graph_batch_size(plan):
            graph = self._graphs.stage(batch)
            self._planned.record()
            graph.replay()
            return self._model.logits(self._graphs.hidden(batch.num_requests))
        return self._model.logits(self._run_eagerly(batch))

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> PendingStep:
        tokens_host = sample(self.logits(plan), plan.yielding).to("cpu", non_blocking=True)
        done = torch.Event("cuda")
        done.record()
        return PendingStep(tokens_host, done, self._graph_batch_size(plan))

    def collect(self, step: PendingStep) -> StepResult:
        step.done.synchronize()
        return StepResult(step.tokens_host.tolist(), step.graph_batch_size)

    def _graph_batch_size(self, plan: StepPlan) -> int | None:
        return self._graphs.size_for(len(plan.generation)) if self._graphs and not plan.context else None

    def _run_eagerly(self, batch: Batch) -> Tensor:
        """Prompts and generating requests go through one attention call. Gives the yielding rows."""
        pinned, sizes = pin(
            batch.token_indptr,
            batch.block_indptr,
            batch.last_block_fill,
            batch.block_ids,
            batch.token_ids,
            batch.positions,
            batch.token_requests,
            batch.yield_rows,
        )
        token_indptr_host, block_indptr_host, last_block_fill_host, *_ = pinned.split_with_sizes(sizes)
        _, block_indptr, last_block_fill, block_ids, token_ids, positions, token_requests, yield_rows = (
            pinned.to("cuda", non_blocking=True).split_with_sizes(sizes)
        )
        self._wrapper.plan(
            qo_indptr=token_indptr_host,
            paged_kv_indptr=block_indptr_host,
            paged_kv_indices=block_ids,
            paged_kv_last_page_len=last_block_fill_host,
            num_qo_heads=self._config.num_heads,
            num_kv_heads=self._config.num_kv_heads,
            head_dim_qk=self._config.head_size,
            page_size=self._tokens_per_block,
            causal=True,
            q_data_type=self._torch_dtype,
            kv_data_type=self._torch_dtype,
        )
        self._planned.record()
        attention = FlashInferAttention(
            self._wrapper, self._kv_cache, token_requests, positions, block_ids, block_indptr, last_block_fill
        )
        return self._model.forward(token_ids, positions, attention).index_select(0, yield_rows)

    def _allocate_kv_cache(self, num_blocks: int) -> list[tuple[Tensor, Tensor]]:
        shape = self._config.kv_cache_shape(num_blocks, self._tokens_per_block)
        return [(keys, values) for keys, values in torch.zeros(shape, dtype=self._torch_dtype, device="cuda")]

    def _profile(self, num_tokens: int, num_requests: int) -> int:
        """Run the largest step with the costliest sampling, and give the bytes that it took.

        Every block table points at block 0, so that no trial pool is needed.
        """
        length, longer = divmod(num_tokens, num_requests)
        chunks = []
        for index in range(num_requests):
            prompt = [0] * (length + (index < longer))
            sequence = Sequence(Request(index, prompt, 1, Sampling(temperature=1.0, top_p=0.5)))
            sequence.blocks = [0] * -(-len(prompt) // self._tokens_per_block)
            chunks.append(Chunk(sequence, 0, len(prompt), yields_token=True))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self.collect(self.launch(StepPlan([], chunks, 0, 0, Limit.NONE)))
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()


def _choose_dtype(asked: Dtype) -> Dtype:
    if asked is Dtype.FLOAT32:
        raise InputError(
            "FlashInfer has no float32 attention. Use --dtype bfloat16 or float16, or --device cpu."
        )
    if asked is Dtype.AUTO:
        return Dtype.BFLOAT16 if torch.cuda.is_bf16_supported(including_emulation=False) else Dtype.FLOAT16
    return asked
