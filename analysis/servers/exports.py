"""What servers share in spelling a tune's settings."""

import math

from batchscope.analysis.servers.base import Tuned
from batchscope.records.iteration import MemoryBudget


def with_remarks(
    flags: list[str],
    values: Tuned,
    fraction: str,
    memory: MemoryBudget | None,
    used_bytes: int,
    cap: str,
) -> list[str]:
    """These servers take a share of all memory, where ours is a share of what is left. So it is converted."""
    remarks = uncapped(values, cap)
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


def uncapped(values: Tuned, name: str) -> list[str]:
    return [f"# leave out {name}"] * (values.get("max_kv_tokens") == 0)
