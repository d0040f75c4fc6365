"""The most throughput that any schedule could get from a device."""

from collections.abc import Sequence
from dataclasses import replace

from batchscope.perf.cards import Card
from batchscope.perf.deployment import Deployment
from batchscope.perf.roofline import Roofline, Step
from batchscope.records.bench import Bound, PeakRates


def limit_of(
    deployment: Deployment,
    ceilings: PeakRates,
    lengths: list[tuple[int, int]],
    clients: int,
    cached_tokens: int,
) -> Bound:
    rate = ceilings.matmul_tflop_per_s
    card = Card(name="", memory_gib=1, memory_tb_per_s=ceilings.memory_tb_per_s, bf16_tflop_per_s=rate)
    matmuls_ms, memory_ms = least_times_ms(replace(deployment, card=card), lengths, clients, cached_tokens)
    return Bound(
        output_tokens_per_s=round(1e3 * sum(output for _, output in lengths) / max(matmuls_ms, memory_ms), 1),
        bound_by="matmuls" if matmuls_ms > memory_ms else "memory",
        ceilings=ceilings,
    )


def least_times_ms(
    deployment: Deployment,
    lengths: Sequence[tuple[float, float]],
    clients: float,
    cached_tokens: float,
    *,
    is_steady: bool = False,
) -> tuple[float, float]:
    """A run takes at least as long as its matmuls, and at least as long as its reads of weights and KV.

    In a steady load, these requests stand for many more. Tokens are taken to choose experts evenly.
    """
    roofline, outputs = Roofline(deployment), [output for _, output in lengths]
    # A token that yields nothing can skip most of the last layer.
    silent = (sum(prompt - 1 for prompt, _ in lengths) - cached_tokens) * (1 - 1 / deployment.shape.layers)
    whole = roofline.work(Step(prompt_tokens=silent + sum(outputs), yields=sum(outputs)))
    matmuls_ms = whole.matmuls_ms + whole.narrow_matmuls_ms + whole.expert_matmuls_ms + whole.head_matmul_ms

    steps = max(0 if is_steady else max(outputs), sum(outputs) / clients)
    weights_ms = roofline.work(Step(decodes=max(1, sum(outputs) / steps))).all_weights_ms
    decodes = (
        Step(decodes=output - 1, kv_tokens=(output - 1) * (prompt + output / 2)) for prompt, output in lengths
    )
    return matmuls_ms, steps * weights_ms + sum(roofline.work(each).kv_ms for each in decodes)
