"""Measure the device's peak rates: of its memory, and of its matmuls."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from batchscope.records.bench import PeakRates
from batchscope.records.choices import Device, Dtype, Quant

if TYPE_CHECKING:
    import torch

_BUFFER_BYTES = {Device.CUDA: 1 << 31, Device.CPU: 1 << 29}  # far above any cache
# A GPU lowers its clock within a second of full load, and keeps it there.
_MATMUL_S = {Device.CUDA: 1.0, Device.CPU: 0.2}
_MATMUL_SIZES = {Device.CUDA: 8192, Device.CPU: 512}


def measure_peak_rates(device: Device, dtype: Dtype, quant: Quant) -> PeakRates:
    """Of a real device. Drop the engine first, for room."""
    rates = _bytes_per_s(device), _flop_per_s(device, dtype, quant)
    return PeakRates(*(round(rate / 1e12, 4) for rate in rates))


def _bytes_per_s(device: Device) -> float:
    """The better of copying a buffer's half and of reading it all."""
    import torch

    size = _BUFFER_BYTES[device]
    fill = torch.rand if device is Device.CUDA else torch.ones  # a CPU takes a second to draw so many
    buffer = fill(2, size // 8, device=device)
    return size * max(
        _rate(work, buffer.device, 0.1) for work in (lambda: buffer[0].copy_(buffer[1]), buffer.sum)
    )


def _flop_per_s(device: Device, dtype: Dtype, quant: Quant) -> float:
    import torch

    size, is_fp8 = _MATMUL_SIZES[device], quant is Quant.FP8 and device is Device.CUDA
    kind = torch.float8_e4m3fn if is_fp8 else getattr(torch, dtype)
    (left, right), one = (
        torch.randn(2, size, size, device=device).to(kind),
        torch.ones((), device=device),
    )

    def multiply() -> "torch.Tensor":
        if is_fp8:
            return torch._scaled_mm(left, right.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        return torch.mm(left, right.T)

    return 2 * size**3 * _rate(multiply, left.device, _MATMUL_S[device])


def _rate(work: Callable[[], object], device: "torch.device", seconds: float) -> float:
    """Calls a second, after as long a warm-up."""
    import torch

    at_once = 20 if device.type == "cuda" else 1
    for _ in range(2):
        calls, start_s = 0, time.perf_counter()
        while (taken_s := time.perf_counter() - start_s) < seconds:
            for _ in range(at_once):
                work()
            getattr(torch, device.type).synchronize()
            calls += at_once
    return calls / taken_s
