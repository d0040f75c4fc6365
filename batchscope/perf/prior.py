"""How far real servers stay from the roofline. docs/performance-model.md says what each constant is."""

from typing import NamedTuple


class Constants(NamedTuple):
    # `python -m benchmarks.perf_model --refit` prints these.
    weights_efficiency: float = 0.919
    quantized_efficiency: float = 0.806
    kv_efficiency: float = 0.779
    matmul_efficiency: float = 0.898
    halving_tflop_per_s: float = 8.51e03
    expert_efficiency: float = 0.273
    activation_passes: float = 27
    hop_ms: float = 0.00404
    layer_ms: float = 0.0499
    expert_layer_ms: float = 0.0277
    latent_layer_ms: float = 0.0642
    request_ms: float = 0.00931
    launch_layer_ms: float = 0.501
    bunching_steps: float = 1.23
    bunching_share: float = 0.0361
    # These are set by hand, from single measurements.
    attention_efficiency: float = 0.8
    reread_share: float = 0.5
    link_efficiency: float = 0.7
    front_end_ms: float = 8.0
    front_end_token_ms: float = 0.007
    host_step_ms: float = 1.0
    host_request_ms: float = 0.004
    host_token_ms: float = 0.0001
    exposed_share: float = 0.6
    # Only a fit to one server moves these.
    slowdown: float = 1.0
    pool_share: float = 1.0
    # And only a calibration, which has single steps to tell them by, moves these.
    prompt_kv_passes: float = 1.0
    graphed_attention_slowdown: float = 1.0
    serial_read_ms: float = 0.0


PRIOR = Constants()

# How much one server's constants differ from those, as deviations of their logarithms.
SERVER_DEVIATIONS = {
    "slowdown": 0.08,
    "weights_efficiency": 0.1,
    "kv_efficiency": 0.2,
    "matmul_efficiency": 0.15,
    "expert_efficiency": 0.4,
    "activation_passes": 0.5,
    "hop_ms": 0.5,
    "layer_ms": 0.4,
    "request_ms": 0.7,
    "launch_layer_ms": 0.3,
    "bunching_steps": 0.7,
    "bunching_share": 0.7,
    "front_end_ms": 1.0,
    "pool_share": 0.1,
}
