"""A step's time: its roofline, over the efficiencies that servers reach."""

import bisect
from typing import NamedTuple

from batchscope.perf.deployment import Deployment
from batchscope.perf.prior import Constants
from batchscope.perf.roofline import Roofline, Step, Work, narrow_tflop_per_s
from batchscope.records.choices import Precision


class RowFactors(NamedTuple):
    """What one card's kernels take over the smooth model, by a step's rows. A calibration measures them."""

    rows: list[float]  # rising
    factors: list[float]

    def at(self, rows: float) -> float:
        above = bisect.bisect_left(self.rows, rows)
        if above in (0, len(self.rows)):
            return self.factors[min(above, len(self.rows) - 1)]
        share = (rows - self.rows[above - 1]) / (self.rows[above] - self.rows[above - 1])
        # Harmonically, so that a time which rises from one size to the next does not dip between them.
        return 1 / ((1 - share) / self.factors[above - 1] + share / self.factors[above])


class StepTime:
    def __init__(
        self, deployment: Deployment, constants: Constants, by_rows: RowFactors | None = None
    ) -> None:
        self.deployment, self.constants, self.by_rows = deployment, constants, by_rows
        self.roofline = Roofline(deployment)
        # The higher a peak rate, the less of it a card holds, as power and memory lag behind.
        wide = deployment.card.bf16_tflop_per_s
        self._wide_slowness, self._narrow_slowness = (
            (1 + peak / constants.halving_tflop_per_s) / constants.matmul_efficiency
            for peak in (wide, narrow_tflop_per_s(deployment) or wide)
        )
        self._expert_reads = 1 if deployment.precision is Precision.BF16 else constants.quantized_efficiency

    def ms(self, step: Step) -> float:
        before_ms, after_ms = self.host_ms(step)
        extra_ms = self.deployment.host_ms
        device_ms = self.device_ms(step) + (0 if self.deployment.overlap else before_ms + extra_ms)
        return max(device_ms, before_ms + after_ms + extra_ms)

    def host_ms(self, step: Step) -> tuple[float, float]:
        """Before the device can start, and after."""
        c = self.constants
        planning_ms = c.host_step_ms + c.host_request_ms * step.decodes + c.host_token_ms * step.prompt_tokens
        launches_ms = 0 if step.graph_rows else c.launch_layer_ms * self.deployment.shape.layers
        return c.exposed_share * planning_ms, max(0, 1 - c.exposed_share) * planning_ms + launches_ms

    def device_ms(self, step: Step) -> float:
        work = self.roofline.work(step)
        factor = self.by_rows.at(work.rows) if self.by_rows else 1
        return factor * self.rows_ms(work) + self.requests_ms(work)

    def rows_ms(self, work: Work) -> float:
        """What depends only on the step's tokens. This and the next take arrays too."""
        c = self.constants
        weights_ms = (
            work.weights_ms + work.quantized_weights_ms / c.quantized_efficiency
        ) / c.weights_efficiency
        matmuls_ms = work.matmuls_ms * self._wide_slowness + work.narrow_matmuls_ms * self._narrow_slowness
        experts_ms = work.experts_ms / self._expert_reads / c.weights_efficiency
        return c.slowdown * (
            _overlapped(weights_ms, matmuls_ms)
            + _overlapped(experts_ms, work.expert_matmuls_ms * self._narrow_slowness / c.expert_efficiency)
            + work.activations_ms * c.activation_passes
            + work.link_ms / c.link_efficiency
            + work.link_hops * c.hop_ms
            + work.layers * c.layer_ms
            + work.expert_layers * c.expert_layer_ms
            + work.latent_layers * c.latent_layer_ms
        )

    def requests_ms(self, work: Work) -> float:
        """Attention, the head and sampling."""
        c = self.constants
        kv_ms = (work.kv_ms + c.reread_share * work.reread_kv_ms) / c.kv_efficiency
        prompt_kv_ms = work.prompt_kv_ms + work.thin_prompt_kv_ms * (c.prompt_kv_passes - 1)
        kv_ms = _overlapped(kv_ms, work.serial_reads * c.serial_read_ms)
        attention_ms = work.attention_ms + work.graphed_attention_ms * (c.graphed_attention_slowdown - 1)
        attention_slowness = self._wide_slowness / c.attention_efficiency
        return c.slowdown * (
            _overlapped(kv_ms, work.decode_attention_ms * attention_slowness)
            + _overlapped(prompt_kv_ms, attention_ms * attention_slowness)
            + _overlapped(work.head_ms / c.weights_efficiency, work.head_matmul_ms * self._wide_slowness)
            + work.yields * c.request_ms
        )


def _overlapped(reads_ms: float, arithmetic_ms: float) -> float:
    """The longer hides most of the shorter."""
    both: float = (reads_ms * reads_ms + arithmetic_ms * arithmetic_ms) ** 0.5
    return both
