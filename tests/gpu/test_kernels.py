"""Each Triton kernel against plain PyTorch in float64. TRITON_INTERPRET=1 runs most without a GPU."""

import os
import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from batchscope.engine.executors.cuda_inputs import HostInputs, Layout
from batchscope.engine.executors.sampler import sample
from batchscope.engine.executors.trial_steps import trial_chunk
from batchscope.engine.kernels import shared_prefixes
from batchscope.engine.kernels.attention_work import Heads
from batchscope.engine.models.checkpoint import LARGE_MODEL, PRESETS
from batchscope.engine.models.config import Routing
from batchscope.engine.models.fp8 import FP8, widen
from batchscope.engine.models.kernels import Experts, Linear, Reach, TorchKernels
from batchscope.engine.scheduling.batch import Batch
from batchscope.engine.scheduling.plan import StepPlan
from batchscope.engine.scheduling.request import Request, Sampling, Sequence

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
DEVICE, DTYPE = ("cpu", torch.float16) if INTERPRETED else ("cuda", torch.bfloat16)
ROUNDING = {DTYPE: 0.006, FP8: 0.3 if INTERPRETED else 0.05}  # the interpreter drops carries in fp8


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randn(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_rows_close(got, wanted, bound):
    errors = (got.double() - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)
    assert errors.nan_to_num(torch.inf).max() < bound


def random_product(num_parts, num_rows, width):
    from batchscope.engine.kernels.rows import Product

    if num_parts > 1:
        parts = randn(num_parts, num_rows, width, dtype=torch.float32)
        return Product(parts), parts.double().sum(0)
    product = Product(randn(1, num_rows, width), torch.rand(num_rows, device=DEVICE) + 0.5, randn(width))
    return product, product.parts[0].double() * product.scales[:, None] + product.bias


def random_linear(scales, *shape):
    """In 16 bits, or in fp8 with scales by the matrix, the output or the block."""
    *experts, outputs, inputs = shape
    if not scales:
        return Linear(randn(*shape) * inputs**-0.5, None)
    sizes = {"matrix": (1, 1), "output": (outputs, 1), "block": (outputs, -(-inputs // 128))}[scales]
    scale = (2 * torch.rand(*experts, *sizes, device=DEVICE) + 0.1) * inputs**-0.5
    return Linear(randn(*shape, dtype=FP8), None, scale)


def exactly(linear, x):
    weight = linear.weight if linear.scale is None else widen(linear.weight, linear.scale)
    return x.double() @ weight.double().T + (0 if linear.bias is None else linear.bias)


def values_of(rows):
    return rows.values.double() * (1 if rows.scales is None else rows.scales[:, None])


@pytest.mark.parametrize(("num_parts", "width", "dtype"), [(1, 576, DTYPE), (4, 4096, DTYPE), (1, 4096, FP8)])
def test_add_and_norm(num_parts, width, dtype):
    from batchscope.engine.kernels.norm import add_and_norm

    residual, weight, (product, addend) = randn(5, width), randn(width), random_product(num_parts, 5, width)
    total = residual + addend
    rows = add_and_norm(residual, product, weight, 0.5, dtype)
    assert_rows_close(residual, total, ROUNDING[DTYPE])
    assert_rows_close(
        values_of(rows), functional.rms_norm(total, [width], weight.double(), 0.5), ROUNDING[dtype]
    )


def test_each_row_has_its_own_fp8_scale():
    from batchscope.engine.kernels.norm import quantize_rows

    x = randn(3, 576) * torch.tensor([[1e-3], [1e3], [0]], device=DEVICE, dtype=DTYPE)
    got = values_of(quantize_rows(x))
    assert_rows_close(got[:2], x[:2].double(), ROUNDING[FP8])
    assert not got[2].any()


@pytest.mark.parametrize(("width", "dtype"), [(1536, DTYPE), (14336, DTYPE), (14336, FP8)])
def test_silu_and_mul(width, dtype):
    from batchscope.engine.kernels.activation import silu_and_mul

    product, exact = random_product(1, 3, 2 * width)
    wanted = functional.silu(exact[:, :width]) * exact[:, width:]
    assert_rows_close(values_of(silu_and_mul(product, dtype)), wanted, ROUNDING[dtype])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "page", "kv_dtype", "reach"),
    [
        (8, 2, 128, 32, DTYPE, Reach()),
        (9, 3, 64, 5, DTYPE, Reach()),
        (2, 2, 64, 128, DTYPE, Reach()),
        (8, 2, 128, 32, FP8, Reach()),
        (4, 2, 64, 32, DTYPE, Reach(window=32)),  # whole spans of the long context lie before it
        (4, 1, 64, 16, DTYPE, Reach(scale=0.05, window=300)),
        (2, 2, 64, 5, DTYPE, Reach(window=1)),
    ],
)
@pytest.mark.parametrize("are_thin", [False, True])
def test_rope_the_page_write_and_attention(
    heads, kv_heads, head_size, page, kv_dtype, reach, are_thin, monkeypatch
):
    """Decodes, split or with a shared prefix, beside whole and resumed prompts, padded as in a graph."""
    from batchscope.engine.executors.cuda_attention import CudaAttention
    from batchscope.engine.kernels.attention import SpanBuffers
    from batchscope.engine.kernels.rope import LayerCache

    sharers = (701, 720, 1300, 800, 705)
    decodes = [(1, context) for context in (*sharers, 1, 31, 32, 33, 2500, 64, 65, 257)]
    prompts = [(1, 1), (70, 70), (23, 300), (128, 2400 if are_thin else 128)]
    chunks = [trial_chunk(new, context, page, Sampling()) for new, context in decodes + prompts]
    free = list(range(sum(len(chunk.sequence.blocks) for chunk in chunks) + 1))
    shape = len(free), kv_heads, page, head_size
    random.Random(0).shuffle(free)
    for chunk in chunks:
        chunk.sequence.blocks = [free.pop() for _ in chunk.sequence.blocks]
    for chunk in chunks[1 : len(sharers)]:
        chunk.sequence.blocks[: 700 // page] = chunks[0].sequence.blocks[: 700 // page]
    monkeypatch.setattr(shared_prefixes, "_LEAST_SPARED_TOKENS", 0)
    batch = Batch.pack(StepPlan(chunks[: len(decodes)], chunks[len(decodes) :]), page)
    sizes = Heads(heads // kv_heads, kv_heads * head_size * kv_dtype.itemsize)
    host = HostInputs.of(batch, sizes, shares=not reach.window)
    assert len(host.sharers) == (len(sharers) + (23 + 128) * are_thin) * (not reach.window)
    layout = Layout(*(size + 3 for size in host.layout))
    inputs = layout.views(host.pack(layout).to(DEVICE))

    scales = (0.5, 0.25) if kv_dtype == FP8 else (1.0, 1.0)
    cache = LayerCache(randn(*shape, dtype=kv_dtype), randn(*shape, dtype=kv_dtype), *scales)
    wanted = [
        (half.double() * scale).transpose(1, 2).flatten(0, 1)
        for half, scale in zip(cache, scales, strict=False)
    ]
    product, exact = random_product(1, layout.rows, (heads + 2 * kv_heads) * head_size)
    angles = randn(2500, head_size // 2, dtype=torch.float32)
    buffers = SpanBuffers.allocate(sizes, kv_heads, head_size, torch.device(DEVICE))
    attention = CudaAttention([cache], [reach], buffers, DTYPE, inputs)
    out, again = (
        attention.rotate_and_attend(0, product, torch.cat([angles.cos(), angles.sin()], dim=1))
        for _ in range(2)
    )

    rows = len(batch.token_ids)
    assert torch.equal(out[:rows], again[:rows])
    q, k, v = exact[:rows].view(rows, -1, head_size).split([heads, kv_heads, kv_heads], dim=1)
    turns = torch.exp(1j * angles[inputs.positions[:rows]].double())[:, None]
    q, k = (torch.complex(*each.chunk(2, dim=-1)) * turns for each in (q, k))
    q, k = (torch.cat([each.real, each.imag], dim=-1) for each in (q, k))
    stored = [
        (half.double() * scale).transpose(1, 2).flatten(0, 1)
        for half, scale in zip(cache, scales, strict=False)
    ]
    for got, expected, new in zip(stored, wanted, (k, v), strict=True):
        expected[inputs.slots[:rows]] = new
        assert_rows_close(got, expected, ROUNDING[kv_dtype])
    for chunk, first in zip(chunks, batch.token_indptr.tolist(), strict=False):
        slots = [chunk.sequence.blocks[at // page] * page + at % page for at in range(chunk.end)]
        own = slice(first, first + chunk.end - chunk.start)
        behind = inputs.positions[own, None] - torch.arange(chunk.end, device=DEVICE)
        visible = (behind >= 0) & (behind < (reach.window or chunk.end))
        operands = (each.transpose(0, 1) for each in (q[own], stored[0][slots], stored[1][slots]))
        expected = functional.scaled_dot_product_attention(
            *operands, visible, scale=reach.scale, enable_gqa=True
        )
        assert_rows_close(out[own], expected.transpose(0, 1), 0.012)


@pytest.mark.parametrize("vocab_size", [1000, 9001])
def test_fused_sampling_draws_what_the_plain_sampler_draws(vocab_size):
    from batchscope.engine.kernels.sampling import pick_tokens

    logits = randn(120, vocab_size) * 3
    logits[3, [700, 17]] = 50  # a tie goes to the first

    def draw(fused, kinds):
        settings = [Sampling(**{"temperature": 0.8, "seed": row} | kinds[row % 4]) for row in range(120)]
        return sample(logits, [Sequence(Request(0, [1], 1, one)) for one in settings], fused)

    assert torch.equal(draw(pick_tokens, [{"temperature": 0.0}] * 4), logits.argmax(dim=1))
    mixed = [{}, {"top_k": 5}, {"temperature": 3.0}, {"temperature": 0.0}]
    assert (draw(pick_tokens, mixed) == draw(None, mixed)).sum() >= 118  # a boundary may round either way


SCALES = [None, "matrix", "output", "block"]


@pytest.mark.parametrize("scales", SCALES[:3])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 4096), (4096, 14336), (28672, 4096)])
def test_our_matmuls_at_each_edge_of_their_tiles(shape, scales):
    from batchscope.engine.kernels import chain, gated_matmul, norm, thin_matmul
    from batchscope.engine.kernels.rows import Rows

    if not chain.is_hopper():
        pytest.skip("cuBLAS does these on other GPUs")
    linear, is_gated, served = random_linear(scales, *shape), shape[0] == 28672, []
    for num_rows in (2, 16, 17, 33, 64, 65, 128, 255, 1000, 2049 + 128):
        x = (norm.quantize_rows if scales else Rows)(randn(num_rows, shape[1]))
        wanted = exactly(linear, values_of(x))
        if is_gated:
            wanted = functional.silu(wanted[:, :14336]) * wanted[:, 14336:]
        if tiling := thin_matmul.tiling_for(num_rows, linear, is_gated=is_gated):
            got = thin_matmul.stream(x, linear, tiling, DTYPE, is_gated=is_gated).double().sum(0)
        elif is_gated and not scales and gated_matmul.serves(num_rows, linear.weight):
            got = gated_matmul.multiply(x.values, linear.weight)
        else:
            continue
        assert_rows_close(got, wanted, ROUNDING[DTYPE] * (1 + bool(scales)))  # fp8's sums have fewer bits
        served.append(num_rows)
    assert len(served) >= (10 if is_gated and not scales else 5)


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize(("hidden", "width", "has_bias"), [(576, 96, True), (256, 1536, False)])
@pytest.mark.parametrize("num_rows", [1, 37])
def test_an_mlp_with_its_norm_and_residual(num_rows, hidden, width, has_bias, scales):
    from batchscope.engine.executors.cuda_kernels import FusedKernels

    if INTERPRETED and num_rows > 1 and scales in ("matrix", "output"):
        pytest.skip("cuBLAS does these")
    gate_up, down = random_linear(scales, 2 * width, hidden), random_linear(scales, hidden, width)
    if has_bias:
        gate_up.bias, down.bias = randn(2 * width), randn(hidden)
    residual, gain = randn(num_rows, hidden) / 8, randn(hidden)
    gate, up = exactly(gate_up, functional.rms_norm(residual.double(), [hidden], gain.double(), 0.01)).chunk(
        2, 1
    )
    wanted = residual + exactly(down, functional.silu(gate) * up)
    fused = FusedKernels(0.01, DTYPE, torch.device(DEVICE))
    x = fused.gated(fused.norm(residual, gain), gate_up)
    normed = fused.finished(fused.add_and_norm(x, down, residual, gain))
    bound = 2 * ROUNDING[FP8 if scales and num_rows > 1 else DTYPE]  # one row is not rounded to fp8
    assert_rows_close(residual, wanted, bound)
    assert_rows_close(normed, functional.rms_norm(wanted, [hidden], gain.double(), 0.01), bound)


@pytest.mark.parametrize(("kv_dtype", "scales"), [(DTYPE, (1.0, 1.0)), (FP8, (0.5, 4.0))])
def test_contexts_are_copied_out_of_their_pages(kv_dtype, scales):
    from batchscope.engine.kernels.gather import gather
    from batchscope.engine.kernels.rope import LayerCache

    cache = LayerCache(*randn(2, 20, 3, 5, 64, dtype=kv_dtype), *scales)
    slots = torch.randperm(100, device=DEVICE)[:70].int()
    for got, pages, scale in zip(gather(cache, slots, randn(2, 90, 3, 64)), cache, scales, strict=False):
        assert torch.equal(got, scale * pages.to(DTYPE).transpose(1, 2).flatten(0, 1)[slots])


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize(
    ("num_rows", "padding", "count", "active"),
    [(1, 0, 12, 3), (1, 2, 40, 3), (21, 2, 12, 3), (90, 2, 8, 2), (300, 2, 5, 2)],
)
def test_experts_alone_and_in_each_tiling(num_rows, padding, count, active, scales):
    from batchscope.engine.executors.cuda_kernels import FusedKernels

    routing = Routing(experts=count, active=active, renormalizes=count == 12)
    # Each logit is one of the row's own values, which no rounding makes equal.
    x, router = randn(num_rows + padding, 256), torch.eye(count, 256, device=DEVICE, dtype=DTYPE)
    x[:, :count] = torch.rand(len(x), count, device=DEVICE).argsort() / 4
    x[num_rows:] = torch.nan
    linears = random_linear(scales, count, 2 * 160, 256), random_linear(scales, count, 256, 160)
    experts, gain = Experts(routing, router, *linears), randn(256)
    slots = torch.tensor([0] * num_rows + [-1] * padding, device=DEVICE, dtype=torch.int32)
    attention = SimpleNamespace(inputs=SimpleNamespace(slots=slots))
    got, wanted = torch.zeros_like(x), torch.zeros_like(x[:num_rows])
    fused = FusedKernels(1e-6, DTYPE, torch.device(DEVICE))
    fused.finished(fused.mix_and_norm(x, experts, attention, got, gain))
    TorchKernels(PRESETS[LARGE_MODEL]).mix_and_norm(x[:num_rows], experts, None, wanted, gain)
    assert_rows_close(got[:num_rows], wanted.double(), 2 * ROUNDING[FP8] if scales else 3 * ROUNDING[DTYPE])
