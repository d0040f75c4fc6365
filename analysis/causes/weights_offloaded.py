"""Part of the model lives on the host, and is read or run there at every step."""

from batchscope.analysis.causes.base import Assessment, Branch, Fix, RuledOut, TimeLost, cause
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.records.finding import Cause, Confidence

_BUS_GIB_PER_S = 25  # PCIe 4.0


@cause(Cause.WEIGHTS_OFFLOADED, Branch.SLOW_STEPS)
def assess(window: Window) -> Assessment | None:
    settings = window.settings
    option = settings.offloaded_by
    gib = settings.offloaded_gib
    on_gpu = settings.gpu_layers
    layers = settings.layers
    if on_gpu and layers and on_gpu < layers:  # with none, there is no GPU to wait for
        name, summary = "layers", f"{layers - on_gpu:,} of the model's {layers:,} layers run on the CPU"
    elif settings.host_share:
        name, summary = "host_share", f"{settings.host_share:.0%} of the model is on the CPU"
    elif gib:
        name = "offloaded_gib"
        summary = f"{gib:,.3g} GiB of each GPU's weights are read from the host at every step"
    elif option:
        name, summary = "offloaded_by", f"{option} keeps part of the model on the host"
    elif on_gpu and layers:
        return Assessment(RuledOut(f"offloading: all {layers:,} layers are on the GPU"))
    else:
        return None
    room = "a smaller quantization, a shorter context or more GPUs"
    advice = f"make the model fit on the GPUs with {room}" + f", then remove {option}" * bool(option)
    step_ms, series = steps.quickest_step_ms(window), window.context.series
    if step_ms is None and series and series.unit == "tokens/s" and series.points[0].concurrency == 1:
        step_ms = 1e3 / series.points[0].throughput
    share = min(NEAR, 1e3 * gib / _BUS_GIB_PER_S / step_ms) if gib and step_ms else None
    evidence = [summary + settings.source_of(name)] + (
        [f"a step takes about {step_ms:,.0f} ms"] if step_ms else []
    )
    return Assessment(
        TimeLost(share),
        summary,
        evidence,
        Fix(advice, option),
        "the time between a request's tokens falls",
        Confidence.LIKELY if step_ms or name in ("layers", "host_share") else Confidence.POSSIBLE,
        name,
    )
