"""The model, fitted to the many single steps of a profile."""

import math
from statistics import median
from typing import NamedTuple

import numpy as np

from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import Array, PerfModel
from batchscope.perf.prior import PRIOR, Constants
from batchscope.perf.roofline import Roofline, Step, Work
from batchscope.perf.step_time import RowFactors, StepTime

# The card's rates are its measured ceilings, which a GPU's large matmuls come near.
_START = PRIOR._replace(
    weights_efficiency=1,
    matmul_efficiency=1,
    halving_tflop_per_s=math.inf,
    activation_passes=10,
    prompt_kv_passes=10,
    serial_read_ms=1e-4,
)
_FREE = (
    "quantized_efficiency",
    "expert_efficiency",
    "kv_efficiency",
    "attention_efficiency",
    "prompt_kv_passes",
    "reread_share",
    "graphed_attention_slowdown",
    "serial_read_ms",
    "activation_passes",
    "layer_ms",
    "request_ms",
)
_NEAR, _ANYWHERE = 0.003, 1.0
_NOISE = 0.02


class HostStep(NamedTuple):
    step: Step
    busy_ms: float
    exposed_ms: float | None  # what the device waits for, without overlap


def calibrate(
    deployment: Deployment, device: list[tuple[Step, float]], host: list[HostStep], *, is_near_ceilings: bool
) -> tuple[Constants, RowFactors]:
    from scipy.optimize import isotonic_regression

    roofline, device_ms = Roofline(deployment), np.array([ms for _, ms in device])
    work = Work(*np.array([roofline.work(step) for step, _ in device]).T)
    sizes, size_of = np.unique(work.rows, return_inverse=True)

    def fit_rows(constants: Constants) -> tuple[Array, Array]:
        """Each size's factor, and the times that the steps then take."""
        time = StepTime(deployment, constants)
        rows_ms, requests_ms = np.array(time.rows_ms(work)), np.array(time.requests_ms(work))
        # Steps that the rows' time dominates say most about it.
        weights = (rows_ms / device_ms) ** 2 * np.minimum(1, rows_ms / (rows_ms + requests_ms)) ** 2
        totals = np.bincount(size_of, weights)
        factors = np.bincount(size_of, weights * (device_ms - requests_ms) / rows_ms) / totals
        smooth_ms = rows_ms[np.unique(size_of, return_index=True)[1]]
        rising_ms = isotonic_regression(factors.clip(min=0.1) * smooth_ms, weights=totals).x
        factors = rising_ms / smooth_ms  # more rows never take less
        return factors, factors[size_of] * rows_ms + requests_ms

    def errors(constants: Constants) -> Array:
        factors, fitted_ms = fit_rows(constants)
        return np.concatenate([np.log(fitted_ms / device_ms) / _NOISE, np.log(factors) / (5 * _NOISE)])

    rates = dict.fromkeys(
        ("weights_efficiency", "matmul_efficiency"), _NEAR if is_near_ceilings else _ANYWHERE
    )
    model = PerfModel(_with_host(deployment, host), dict.fromkeys(_FREE, 1.0) | rates)
    constants = model.minimizing(errors).constants
    return constants, RowFactors(sizes.tolist(), fit_rows(constants)[0].tolist())


def _with_host(deployment: Deployment, host: list[HostStep]) -> Constants:
    from scipy.optimize import nnls

    names = "host_step_ms", "host_request_ms", "host_token_ms", "launch_layer_ms"
    if not host:
        return _START._replace(**dict.fromkeys(names, 0.0))
    layers = deployment.shape.layers
    terms = np.array(
        [(1, step.decodes, step.prompt_tokens, layers * (not step.graph_rows)) for step, _, _ in host]
    )
    busy_ms = np.array([each.busy_ms for each in host])
    costs_ms = nnls(terms / busy_ms[:, None], np.ones(len(host)))[0]
    if not any(each.step.graph_rows for each in host):  # so launches cannot be told from the rest
        costs_ms = np.array([costs_ms[0] + layers * costs_ms[3], *costs_ms[1:3], 0])
    planning_ms = terms[:, :3] @ costs_ms[:3]
    shares = [
        each.exposed_ms / ms
        for each, ms in zip(host, planning_ms, strict=True)
        if ms and each.exposed_ms is not None
    ]
    return _START._replace(
        **dict(zip(names, costs_ms.tolist(), strict=True)), exposed_share=float(median(shares or [0]))
    )
