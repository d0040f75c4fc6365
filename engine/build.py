"""From settings to a ready core: choose the device and the model, then load them."""

import gc
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from msgspec import structs

from batchscope.engine.backends import load_weights
from batchscope.engine.clock import Clock, VirtualClock, WallClock
from batchscope.engine.core import EngineCore
from batchscope.engine.executors.base import Executor
from batchscope.engine.executors.simulated import SimulatedExecutor
from batchscope.engine.fast_forward import FastForwardCore
from batchscope.engine.models.checkpoint import LARGE_MODEL, PRESETS, SMALL_MODEL, Checkpoint
from batchscope.engine.scheduling.memory import GIB
from batchscope.engine.simulator.device import SimulatedDevice, device_for
from batchscope.errors import InputError
from batchscope.extras import install_command
from batchscope.records.choices import Backend, Device
from batchscope.records.iteration import EngineInfo
from batchscope.records.settings import EngineSettings
from batchscope.runtime import now_s

Notify = Callable[[str], None]

# For the largest step, and a pool that holds the default sweep's hundred requests.
_LARGE_MODEL_HEADROOM_BYTES = 6 * GIB


def build_core(
    settings: EngineSettings, clock: Clock | None, notify: Notify
) -> tuple[EngineCore, Checkpoint]:
    """With no clock given, a simulated engine runs on a virtual one."""
    loaded = LoadedModel(settings, notify)
    return loaded.build(settings, clock), loaded.checkpoint


class LoadedModel:
    """A model on a device. Engines with other limits are built from it, one at a time, with no new load."""

    def __init__(self, settings: EngineSettings, notify: Notify) -> None:
        self.device = choose_device(settings, notify)
        self.simulated: SimulatedDevice | None = None
        self._weights: Any = None
        self.backend = Backend.NATIVE
        if self.device is Device.SIM:
            self.simulated = _choose_simulated(settings, notify)
            self.checkpoint = Checkpoint(self.simulated.model, self.simulated.config)
            return
        name = settings.model or (
            LARGE_MODEL if self.device is Device.CUDA and _gpu_fits_large() else SMALL_MODEL
        )
        is_random = name in PRESETS or settings.random_weights
        notify(f"Loading {name}{' (random weights)' * is_random} on {self.device}.")
        self.backend, self.checkpoint, self._weights = load_weights(name, settings, self.device, notify)

    @property
    def is_cpu(self) -> bool:
        """Real or simulated."""
        return self.simulated.is_cpu if self.simulated else self.device is Device.CPU

    def build(self, settings: EngineSettings, clock: Clock | None = None) -> EngineCore:
        """The settings must name the same model, precision and fusion. Drop the engine before, first."""
        clock = clock or (VirtualClock(now_s()) if self.simulated else WallClock())
        executor, config = self._executor(settings, clock), self.checkpoint.config
        info = EngineInfo(
            model=self.checkpoint.name,
            device=self.device,
            device_name=executor.device_name,
            simulated=self.device is Device.SIM,
            dtype=executor.dtype,
            vocab_size=config.vocab_size,
            max_seq_len=config.max_seq_len,
            max_num_tokens=settings.max_num_tokens,
            max_batch_size=settings.max_batch_size,
            tokens_per_block=settings.tokens_per_block,
            policy=settings.policy,
            chunked_prefill=settings.chunked_prefill,
            max_graph_batch_size=executor.max_graph_batch_size,
            memory=executor.memory,
            overlap=not self.is_cpu if settings.overlap is None else settings.overlap,
            prefix_cache=settings.prefix_cache,
            quant=self.simulated.quant if self.simulated else settings.quant,
            frontend_limit=settings.frontend_limit,
            window_tokens=config.window_tokens,
            backend=self.backend,
        )
        if self.backend is Backend.AUTODEPLOY:
            model = self._weights
            info = structs.replace(
                info, rmsnorm=model.kernels.rmsnorm, compile=model.is_compiled, passes=model.sites
            )
        kind = FastForwardCore if self.simulated else EngineCore
        return kind(info, executor, clock, host_ms=settings.host_ms, stall_after=settings.stall_after)

    def _executor(self, settings: EngineSettings, clock: Clock) -> Executor[Any]:
        if self.simulated:
            return SimulatedExecutor(self.simulated, settings, clock)
        release_device_memory(self.device)
        if self.device is Device.CUDA:
            from batchscope.engine.executors.cuda import CudaExecutor

            return CudaExecutor(self.checkpoint, settings, self._weights)
        from batchscope.engine.executors.cpu import CpuExecutor

        return CpuExecutor(self.checkpoint, settings, self._weights)


def release_device_memory(device: Device) -> None:
    """Call it once an engine is dropped: the next one sizes its pool by what is free."""
    gc.collect()
    if device is Device.CUDA:
        import torch

        torch.cuda.empty_cache()


def choose_device(settings: EngineSettings, notify: Notify) -> Device:
    asked = settings.device
    if asked is Device.SIM:
        return asked
    if not (find_spec("torch") and find_spec("safetensors")):
        install = install_command("gpu" if asked is Device.CUDA else "engine")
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
            return f"{name} is not installed (run {install_command('gpu')})"
    return None


def _gpu_fits_large() -> bool:
    import torch

    return (
        torch.cuda.mem_get_info()[0] >= 2 * PRESETS[LARGE_MODEL].num_parameters + _LARGE_MODEL_HEADROOM_BYTES
    )


def _choose_simulated(settings: EngineSettings, notify: Notify) -> SimulatedDevice:
    device = device_for(settings)
    profile = device.measured
    notify(f"Simulated: no model runs. Step times are for {device.model} on {device.name}.")
    groups = device.time.deployment.shape.attention
    if any(group.window_tokens != device.config.window_tokens or group.state_values for group in groups):
        notify("The built-in engine's pool holds whole contexts. `diagnose plan` sizes other servers' pools.")
    if device.uncertainty > 1:
        notify(
            f"They are estimated, and true ones may be {device.uncertainty:g} times longer or shorter. "
            "`diagnose calibrate` measures them."
        )
    if settings.backend is Backend.AUTODEPLOY or settings.rmsnorm or settings.compile or settings.dump_graph:
        notify(
            "The backend's settings change nothing here. `diagnose calibrate` measures a profile with them."
        )
    if not settings.fusion:
        notify("--no-fusion changes nothing here: the profile has one time for each step.")
    if not settings.cuda_graphs and not profile.has_graphs:
        notify("--no-cuda-graphs changes nothing here: the profile has no steps with and without graphs.")
    if settings.overlap is False and not settings.host_ms and not any(s.host_ms for s in profile.steps):
        notify("This profile's host takes no time, so overlap has nothing to hide. --host-ms gives it some.")
    return device
