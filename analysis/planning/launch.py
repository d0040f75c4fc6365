"""A planned replica as each server's command."""

import math
import shlex
from collections.abc import Mapping

from batchscope.analysis.causes.base import power_of_two_from
from batchscope.perf.deployment import Deployment
from batchscope.records.choices import Precision

_ROUNDED_TO = 1024


def launch_commands(deployment: Deployment, longest_tokens: float, held_requests: int) -> dict[str, str]:
    shape, tp = deployment.shape, deployment.tp
    model = shape.name.removesuffix("config.json").rstrip("/") or "."
    is_online_fp8 = deployment.precision is Precision.FP8 and shape.precision is Precision.BF16
    if deployment.precision is not shape.precision and not is_online_fp8:
        model = f"${{{deployment.precision.upper()}_CHECKPOINT:?}}"  # a shell refuses it until that is set
    else:
        model = shlex.quote(f"./{model}" if model.startswith("-") else model)
    is_fp8_cache, has_experts = deployment.kv_precision is Precision.FP8, deployment.expert_parallel
    both = {"--quantization": is_online_fp8 and "fp8", "--kv-cache-dtype": is_fp8_cache and "fp8_e4m3"}
    longest = _longest_tokens(deployment, longest_tokens)
    # A server sets memory aside for each place in the batch, so there are few more than the pool can fill.
    batch = min(int(deployment.max_batch_size), 2 * power_of_two_from(held_requests))
    ranks = deployment.attention_ranks
    vllm = both | {
        "--data-parallel-size" if deployment.dp_attention else "--tensor-parallel-size": tp > 1 and tp,
        "--enable-expert-parallel": has_experts,
        "--max-model-len": longest,
        "--max-num-seqs": -(-batch // ranks),
        "--max-num-batched-tokens": deployment.max_num_tokens,
    }
    sglang = both | {
        "--tp-size": tp > 1 and tp,
        "--dp-size": ranks > 1 and ranks,
        "--enable-dp-attention": ranks > 1,
        "--ep-size": has_experts and tp,
        "--context-length": longest,
        "--max-running-requests": batch,
        "--chunked-prefill-size": deployment.max_num_tokens * ranks,
    }
    return {
        "vllm": _spelled(f"vllm serve {model}", vllm),
        "sglang": _spelled(f"sglang serve --model-path {model}", sglang),
    }


def _longest_tokens(deployment: Deployment, needed: float) -> int | None:
    """A server does not start unless its pool holds the longest request that it accepts."""
    most = deployment.shape.max_seq_len
    # Half of it, so that a real pool that is smaller than the estimate still does.
    room_bytes = deployment.free_bytes / 2 / deployment.attention_ranks
    if deployment.token_bytes * most <= room_bytes:
        return None
    return min(
        most,
        max(math.ceil(needed / _ROUNDED_TO), int(room_bytes / deployment.token_bytes) // _ROUNDED_TO)
        * _ROUNDED_TO,
    )


def _spelled(program: str, flags: Mapping[str, object]) -> str:
    return " ".join(
        [program, *(name if value is True else f"{name} {value}" for name, value in flags.items() if value)]
    )
