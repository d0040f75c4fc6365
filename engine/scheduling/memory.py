"""Size the KV pool from the memory that is left, and explain the result."""

from batchscope.errors import DoesNotFit, InputError
from batchscope.records.iteration import EngineInfo, MemoryBudget
from batchscope.records.settings import EngineSettings

GIB = 1 << 30
GPU_KV_FRACTION = 0.9
CPU_KV_FRACTION = 0.25  # host memory is shared with everything else that the user runs


def largest_step_tokens(settings: EngineSettings, max_seq_len: int) -> int:
    """No step holds more tokens than the pool or a full batch does, whatever the budget says."""
    tokens = min(settings.max_num_tokens, settings.max_batch_size * max_seq_len)
    if settings.max_kv_tokens:
        tokens = min(tokens, _cap_in_blocks(settings) * settings.tokens_per_block)
    return tokens


def check_weights_fit(model: str, weights_bytes: int, free_bytes: int, device: str, other_way: str) -> None:
    if weights_bytes > free_bytes:
        raise InputError(
            f"The weights of {model} take {weights_bytes / GIB:.1f} GiB, and {free_bytes / GIB:.1f} GiB is "
            f"free on the {device}. Choose a smaller --model, or {other_way}."
        )


def plan_memory(
    settings: EngineSettings,
    *,
    default_fraction: float,
    kv_bytes_per_token: int,
    total_bytes: int,
    free_bytes: int,
    weights_bytes: int,
    step_bytes: int,
) -> MemoryBudget:
    """`free_bytes` is what is free with the weights loaded and no step running."""
    fraction = settings.kv_fraction or default_fraction
    block_bytes = kv_bytes_per_token * settings.tokens_per_block
    uncapped = int(fraction * (free_bytes - step_bytes)) // block_bytes
    if uncapped < 1:
        raise DoesNotFit(
            f"No room for a KV pool: {free_bytes / GIB:.1f} GiB is free after the weights, the largest step "
            f"takes {step_bytes / GIB:.1f} GiB, and the pool may have {fraction:g} of the rest. "
            "Lower --max-num-tokens or raise --kv-fraction."
        )
    blocks = min(uncapped, _cap_in_blocks(settings)) if settings.max_kv_tokens else uncapped
    return MemoryBudget(
        total_bytes=total_bytes,
        weights_bytes=weights_bytes,
        step_bytes=step_bytes,
        other_bytes=max(0, total_bytes - free_bytes - weights_bytes),
        kv_bytes=blocks * block_bytes,
        kv_fraction=fraction,
        kv_blocks=blocks,
        kv_blocks_uncapped=uncapped,
    )


def describe_memory(info: EngineInfo) -> str:
    budget, block = info.memory, info.tokens_per_block
    pool = f"{budget.kv_blocks:,} blocks x {block} = {budget.kv_blocks * block:,} tokens"
    if budget.kv_blocks < budget.kv_blocks_uncapped:
        pool += f"; capped by --max-kv-tokens, {budget.kv_blocks_uncapped * block:,} would fit"
    else:
        pool += f"; --kv-fraction {budget.kv_fraction:g} of what was left"
    spent = budget.weights_bytes + budget.step_bytes + budget.other_bytes + budget.kv_bytes
    rows = [
        ("weights", budget.weights_bytes, info.dtype.value),
        ("largest step", budget.step_bytes, f"--max-num-tokens {info.max_num_tokens}"),
        ("other", budget.other_bytes, "runtime, workspaces, other processes"),
        ("KV pool", budget.kv_bytes, pool),
        ("unused", max(0, budget.total_bytes - spent), ""),
    ]
    lines = [f"Memory budget on {info.device_name}, {budget.total_bytes / GIB:.2f} GiB:"]
    lines += [f"  {name:<13}{size / GIB:7.2f} GiB  {note}".rstrip() for name, size, note in rows]
    return "\n".join(lines)


def _cap_in_blocks(settings: EngineSettings) -> int:
    return -(-settings.max_kv_tokens // settings.tokens_per_block)
