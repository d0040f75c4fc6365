"""A trial's settings as each server spells them. A line that begins with # is a remark."""

import math
from typing import Any

from batchscope.records.choices import Policy
from batchscope.records.iteration import EngineInfo, MemoryBudget
from batchscope.records.server_log import ServerKind
from batchscope.records.tune import KNOBS, Trial

_VLLM_BLOCK_TOKENS = 16
_MOST_VLLM_SEQUENCES, _LEAST_VLLM_BUDGET = 1024, 2048  # of its defaults, which depend on the card

_Values = dict[str, Any]


def config_lines(trial: Trial, knobs: list[str]) -> dict[str, list[str]]:
    """Only the swept settings, and chunking: a budget means another thing without it."""
    if not (values := {knob: trial.settings.given[knob] for knob in knobs if knob in KNOBS}):
        return {}
    engine = trial.engine
    chunked = engine.chunked_prefill if engine and "max_num_tokens" in values else None
    memory = engine.memory if engine else None
    own = [f"--{knob.replace('_', '-')} {value}" for knob, value in values.items()]
    return {
        ServerKind.TRTLLM: _trtllm(values, chunked),
        ServerKind.TRITON: _triton(values, chunked),
        ServerKind.VLLM: _vllm(values, chunked, engine),
        ServerKind.SGLANG: _sglang(values, chunked, memory),
        ServerKind.BATCHSCOPE: [" ".join(own + ["--no-chunked-prefill"] * (chunked is False))],
    }


def _trtllm(values: _Values, chunked: bool | None) -> list[str]:
    lines = ["# in the --extra_llm_api_options YAML"]
    lines += [f"{name}: {values[name]}" for name in ("max_num_tokens", "max_batch_size") if name in values]
    if chunked is not None:
        lines.append(f"enable_chunked_prefill: {str(chunked).lower()}")
    pool = {"max_tokens": values.get("max_kv_tokens"), "free_gpu_memory_fraction": values.get("kv_fraction")}
    if pool := {key: value for key, value in pool.items() if value}:
        lines += ["kv_cache_config:", *(f"  {key}: {value}" for key, value in pool.items())]
    if policy := values.get("policy"):
        lines += ["scheduler_config:", f"  capacity_scheduler_policy: {policy.upper()}"]
    return lines + _uncapped(values, "kv_cache_config.max_tokens")


def _triton(values: _Values, chunked: bool | None) -> list[str]:
    build = [f"--{name} {values[name]}" for name in ("max_num_tokens", "max_batch_size") if name in values]
    build += ["--use_paged_context_fmha enable"] * bool(chunked)
    policy = values.get("policy")
    parameters = {
        "enable_chunked_context": None if chunked is None else str(chunked).lower(),
        "max_tokens_in_paged_kv_cache": values.get("max_kv_tokens"),
        "kv_cache_free_gpu_mem_fraction": values.get("kv_fraction"),
        "batch_scheduler_policy": None if policy is Policy.STATIC_BATCH else policy,
    }
    stated = [
        f'parameters: {{ key: "{key}" value: {{ string_value: "{value}" }} }}'
        for key, value in parameters.items()
        if value
    ]
    lines = ["# rebuild the engine, with your other flags", " ".join(["trtllm-build", *build])] * bool(build)
    lines += ["# in tensorrt_llm/config.pbtxt", *stated] * bool(stated)
    lines += ["# batch_scheduler_policy cannot select static batches"] * (policy is Policy.STATIC_BATCH)
    return lines + _uncapped(values, "max_tokens_in_paged_kv_cache")


def _vllm(values: _Values, chunked: bool | None, engine: EngineInfo | None) -> list[str]:
    """It refuses a budget below its batch limit, and a pool or a whole prefill below its longest request."""
    flags, budget, batch = [], values.get("max_num_tokens"), values.get("max_batch_size")
    longest = [budget] if budget and chunked is False else []
    if budget or (batch and batch > _LEAST_VLLM_BUDGET):
        flags.append(f"--max-num-batched-tokens {budget or batch}")
    if chunked is not None:
        flags.append(f"--{'' if chunked else 'no-'}enable-chunked-prefill")
    if batch or (budget and budget < _MOST_VLLM_SEQUENCES):
        flags.append(f"--max-num-seqs {min(batch or math.inf, budget or math.inf)}")
    if cap := values.get("max_kv_tokens"):
        blocks = -(-cap // _VLLM_BLOCK_TOKENS) + 1  # it keeps one for itself
        flags.append(f"--block-size {_VLLM_BLOCK_TOKENS} --num-gpu-blocks-override {blocks}")
        longest.append(cap)
    if longest:
        flags.append(f"--max-model-len {min(*longest, engine.max_seq_len if engine else math.inf)}")
    memory = engine.memory if engine else None
    used = memory.weights_bytes + memory.step_bytes + memory.other_bytes if memory else 0
    return _with_remarks(flags, values, "--gpu-memory-utilization", memory, used, "--num-gpu-blocks-override")


def _sglang(values: _Values, chunked: bool | None, memory: MemoryBudget | None) -> list[str]:
    flags = []
    if budget := values.get("max_num_tokens"):
        flags.append(
            f"--chunked-prefill-size {-1 if chunked is False else budget} --max-prefill-tokens {budget}"
        )
        flags += ["--enable-mixed-chunk"] * bool(chunked)
    for knob, flag in (("max_batch_size", "--max-running-requests"), ("max_kv_tokens", "--max-total-tokens")):
        flags += [f"{flag} {values.get(knob)}"] * bool(values.get(knob))
    used = memory.weights_bytes if memory else 0
    return _with_remarks(flags, values, "--mem-fraction-static", memory, used, "--max-total-tokens")


def _with_remarks(
    flags: list[str],
    values: _Values,
    fraction: str,
    memory: MemoryBudget | None,
    used_bytes: int,
    cap: str,
) -> list[str]:
    """These servers take a share of all memory, where ours is a share of what is left. So it is converted."""
    remarks = _uncapped(values, cap)
    if "kv_fraction" in values and memory:
        pool_bytes = memory.kv_bytes / memory.kv_blocks * memory.kv_blocks_uncapped
        flags.append(f"{fraction} {math.floor(100 * (used_bytes + pool_bytes) / memory.total_bytes) / 100}")
    elif "kv_fraction" in values:
        remarks.append(
            f"# {fraction} is a share of all memory: use {values['kv_fraction']} if you launched this"
        )
    if "policy" in values:
        remarks.append("# it has no choice of policy")
    return [" ".join(flags)] * bool(flags) + remarks


def _uncapped(values: _Values, name: str) -> list[str]:
    return [f"# leave out {name}"] * (values.get("max_kv_tokens") == 0)
