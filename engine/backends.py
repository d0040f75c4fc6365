"""Choose whose model code runs, and load the model with it."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from batchscope.engine.autodeploy.refusal import check_config
from batchscope.engine.models.checkpoint import Checkpoint, Source, find_source, with_files
from batchscope.engine.models.config_json import WITH_EXPERTS, parse_config
from batchscope.engine.scheduling.memory import check_weights_fit
from batchscope.errors import InputError
from batchscope.extras import install_command
from batchscope.records.choices import Backend, Device, Quant, RmsNorm
from batchscope.records.settings import EngineSettings

if TYPE_CHECKING:
    from batchscope.engine.models.kernels import Model


def load_weights(
    name: str, settings: EngineSettings, device: Device, notify: Callable[[str], None]
) -> tuple[Backend, Checkpoint, "Model"]:
    source = find_source(name)
    backend = _choose_backend(source, settings, notify)
    if backend is Backend.AUTODEPLOY:
        _check_autodeploy(source, settings, device)
    elif given := [flag for flag in ("rmsnorm", "compile", "dump_graph") if getattr(settings, flag)]:
        raise InputError(f"--{given[0].replace('_', '-')} needs --backend autodeploy.")
    if source.has_own_code and not (backend is Backend.AUTODEPLOY and settings.trust_remote_code):
        notify("The model's own code is not used. That takes --backend autodeploy with --trust-remote-code.")
    if device is Device.CUDA:
        from batchscope.engine.executors.cuda import as_served, load_model, placement

        notify("Kernels are compiled on first use, which takes a few minutes once.")
    else:
        from batchscope.engine.executors.cpu import as_served, load_model, placement

        if settings.quant is Quant.FP8:
            notify("On a CPU fp8 is emulated: it shows the error, and runs slower.")
    has_weights, is_fp8 = not settings.random_weights, settings.quant is Quant.FP8
    if backend is Backend.NATIVE:
        config = as_served(name, parse_config(source.data, name), settings)
        if source.data.get("quantization_config") and not (config.is_fp8 or is_fp8):
            notify("Its weights are widened: fp8 takes fused kernels on Ada or later, and fp8 activations.")
        dtype, _, free_bytes = placement(settings)
        weights_bytes = config.weights_bytes(dtype.itemsize, is_fp8=is_fp8)
        check_weights_fit(name, weights_bytes, free_bytes, f"{device} device", "--device sim")
        checkpoint = with_files(source, has_weights=has_weights).checkpoint(config)
        return backend, checkpoint, load_model(checkpoint, settings)

    from batchscope.engine.autodeploy.deploy import check_without_weights, deploy

    dtype, place, free_bytes = placement(settings)
    source = with_files(source, has_weights=False, has_code=settings.trust_remote_code)
    check_without_weights(source, settings, dtype, place, free_bytes)
    source = with_files(source, has_weights=has_weights)
    model = deploy(source, settings, dtype, place, notify)
    return backend, source.checkpoint(model.config), model


def _choose_backend(source: Source, settings: EngineSettings, notify: Callable[[str], None]) -> Backend:
    if settings.backend is Backend.AUTODEPLOY:
        return settings.backend
    try:
        if source.has_own_code and settings.backend is Backend.AUTO:
            raise InputError(f"{source.name} names code of its own.")
        parse_config(source.data, source.name)
    except InputError as error:
        if source.data.get("model_type") in WITH_EXPERTS and not source.has_own_code:
            raise  # autodeploy has no experts
        if settings.backend is Backend.NATIVE:
            raise InputError(f"{error} Try --backend autodeploy.") from error
        notify(f"{error} Using --backend autodeploy.")
        return Backend.AUTODEPLOY
    return Backend.NATIVE


def _check_autodeploy(source: Source, settings: EngineSettings, device: Device) -> None:
    """Before gigabytes are fetched."""
    check_config(source.data, source.name)
    if not find_spec("transformers"):
        raise InputError(f"--backend autodeploy needs transformers. Run: {install_command('engine')}")
    if settings.quant is not Quant.NONE:
        raise InputError(f"--quant {settings.quant} is the native backend's alone.")
    if settings.rmsnorm not in (None, RmsNorm.TORCH) and device is not Device.CUDA:
        raise InputError(f"--rmsnorm {settings.rmsnorm} is a GPU's kernel. On a CPU there is only torch.")
    if settings.rmsnorm and not settings.fusion:
        raise InputError("--no-fusion leaves the model's own RMSNorm in place, so leave out --rmsnorm.")
