"""From settings to a ready core: choose the device and the model, then load them."""

import gc
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from batchscope.engine.clock import Clock, VirtualClock, WallClock
from batchscope.engine.core import EngineCore
from batchscope.engine.executors.base import Executor
from batchscope.engine.memory import GIB
from batchscope.engine.models.checkpoint import LARGE_MODEL, PRESETS, SMALL_MODEL, Checkpoint, find_checkpoint
from batchscope.errors import InputError
from batchscope.records.choices import Device, Dtype, Quant
from batchscope.records.iteration import EngineInfo
from batchscope.records.settings import EngineSettings
from batchscope.runtime import now_s

Notify = Callable[[str], None]

_INSTALL_ENGINE = "pip install '.[engine]' in batchscope's folder"
_INSTALL_GPU = "pip install '.[gpu]' in batchscope's folder"
# For the largest step, and a pool that holds the default sweep's hundred requests.
_LARGE_MODEL_HEADROOM_BYTES = 6 * GIB


def build_core(
    settings: EngineSettings, clock: Clock | None, notify: Notify
) -> tuple[EngineCore, Checkpoint]:
    """With no clock given, a simulated engine runs on a virtual one."""
    device = _choose_device(settings, notify)
    clock = clock or (VirtualClock(now_s()) if device is Device.SIM else WallClock())
    executor: Executor[Any]
    if device is Device.SIM:
        checkpoint, executor = _simulate(settings, clock, notify)
    else:
        name = settings.model or (LARGE_MODEL if device is Device.CUDA and _gpu_fits_large() else SMALL_MODEL)
        notify(f"Loading {name}{' (random weights)' if name in PRESETS else ''} on {device}.")
        checkpoint = find_checkpoint(name)
        if device is Device.CUDA:
            from batchscope.engine.executors.cuda import CudaExecutor

            notify("Kernels are compiled on first use, which takes a few minutes once.")
            executor = CudaExecutor(checkpoint, settings)
        else:
            from batchscope.engine.executors.cpu import CpuExecutor

            if settings.quant is Quant.FP8:
                notify("On a CPU fp8 is emulated: it shows the error, and runs slower.")
            executor = CpuExecutor(checkpoint, settings)
    info = EngineInfo(
        model=checkpoint.name,
        device=device,
        device_name=executor.device_name,
        simulated=device is Device.SIM,
        dtype=executor.dtype,
        vocab_size=checkpoint.config.vocab_size,
        max_seq_len=checkpoint.config.max_seq_len,
        max_num_tokens=settings.max_num_tokens,
        max_batch_size=settings.max_batch_size,
        tokens_per_block=settings.tokens_per_block,
        policy=settings.policy,
        chunked_prefill=settings.chunked_prefill,
        max_graph_batch_size=executor.max_graph_batch_size,
        memory=executor.memory,
        overlap=device is not Device.CPU if settings.overlap is None else settings.overlap,
        prefix_cache=settings.prefix_cache,
        quant=settings.quant,
        frontend_limit=settings.frontend_limit,
    )
    core = EngineCore(info, executor, clock, host_ms=settings.host_ms, stall_after=settings.stall_after)
    return core, checkpoint


def release_device_memory(info: EngineInfo) -> None:
    """Call it once an engine is dropped: the next one sizes its pool by what is free."""
    gc.collect()
    if info.device is Device.CUDA:
        import torch

        torch.cuda.empty_cache()


def _choose_device(settings: EngineSettings, notify: Notify) -> Device:
    asked = settings.device
    if asked is Device.SIM:
        return asked
    if not (find_spec("torch") and find_spec("safetensors")):
        install = _INSTALL_GPU if asked is Device.CUDA else _INSTALL_ENGINE
        if asked is not Device.AUTO or (settings.model and settings.model not in PRESETS):
            raise InputError(f"Running a real model needs PyTorch: run {install}, or use --device sim.")
        notify(f"PyTorch is not installed, so the engine is simulated. For a real one, run {install}.")
        return Device.SIM
    if asked is Device.CPU:
        return asked
    obstacle = _cuda_obstacle()
    if not obstacle:
        return Device.CUDA
    if asked is Device.CUDA:
        raise InputError(f"--device cuda cannot run: {obstacle}.")
    # Billions of random weights on a CPU would take hours to show nothing.
    fallback = Device.SIM if settings.model in PRESETS else Device.CPU
    notify(f"Using --device {fallback}: {obstacle}.")
    return fallback


def _cuda_obstacle() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return "PyTorch sees no NVIDIA GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the kernels need an Ampere GPU or a later one, not {torch.cuda.get_device_name()}"
    for name in ("FlashInfer", "Triton"):
        if not find_spec(name.lower()):
            return f"{name} is not installed (run {_INSTALL_GPU})"
    return None


def _gpu_fits_large() -> bool:
    import torch

    return (
        torch.cuda.mem_get_info()[0] >= 2 * PRESETS[LARGE_MODEL].num_parameters + _LARGE_MODEL_HEADROOM_BYTES
    )


def _simulate(settings: EngineSettings, clock: Clock, notify: Notify) -> tuple[Checkpoint, Executor[Any]]:
    from batchscope.engine.executors.simulated import SimulatedExecutor
    from batchscope.engine.step_time import load_profile

    profile = load_profile(settings.profile)
    if profile.model not in PRESETS:
        raise InputError(f"The profile is for {profile.model!r}; the simulator knows {', '.join(PRESETS)}.")
    is_bfloat16 = settings.dtype in (Dtype.AUTO, Dtype.BFLOAT16) and settings.quant is Quant.NONE
    if settings.model not in (None, profile.model) or not is_bfloat16:
        raise InputError(
            f"The profile {settings.profile} has step times for the preset {profile.model} in bfloat16 only. "
            "Leave out --model, --dtype and --quant, or use a real --device."
        )
    notify(f"Simulated: no model runs. Step times are fitted to {profile.model} on {profile.device}.")
    for flag, is_on in (("--no-cuda-graphs", settings.cuda_graphs), ("--no-fusion", settings.fusion)):
        if not is_on:
            notify(f"{flag} changes nothing here: the profile has one time for each step.")
    if settings.overlap is False and not settings.host_ms:
        notify("A simulated host takes no time, so overlap has nothing to hide. --host-ms gives it some.")
    checkpoint = find_checkpoint(profile.model)
    return checkpoint, SimulatedExecutor(checkpoint.config, profile, settings, clock)
