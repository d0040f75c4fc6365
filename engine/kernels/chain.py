"""Dependent launch: on Hopper a kernel starts while the one before still runs, and waits for its results.

Some program of a chained kernel must wait, even if none has work: the next kernel relies on that to know
that all earlier ones have ended. A step's metadata and the weights may be read before the wait.
"""

import functools

import torch
import triton
import triton.language as tl


@functools.cache
def is_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


@functools.cache
def multiprocessors() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def chained() -> dict[str, bool]:
    """Keywords for the launch of a kernel that has the parameter CHAINED."""
    return {"CHAINED": is_hopper(), "launch_pdl": is_hopper()}


@triton.jit
def let_next_start(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(lines: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Bring these 128-byte lines into the L2 cache, in the time before the wait."""
    if CHAINED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)
