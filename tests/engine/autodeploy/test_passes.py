"""Each pass alone, on a small graph that it must match and on a near miss that it must leave."""

import pytest
import torch
from torch.nn import functional

from batchscope.engine.autodeploy import export, ops
from batchscope.engine.autodeploy.graph import Rewrite, aten
from batchscope.engine.autodeploy.graph_kernels import GraphKernels
from batchscope.engine.autodeploy.passes import attention, last_tokens, matmuls, norm, simplify
from batchscope.engine.autodeploy.refusal import Unserved
from batchscope.engine.models.checkpoint import LARGE_MODEL, PRESETS
from batchscope.engine.models.kernels import Reach

LENGTH, WIDTH = 64, 8
TOKENS, POSITIONS = torch.tensor([[3, 1, 4, 1, 5]]), torch.arange(5)[None]


class Toy(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body = body
        for name in ("table", "a", "b"):
            self.register_buffer(name, torch.randn(WIDTH, WIDTH))
        self.register_buffer("gain", torch.randn(WIDTH))

    def forward(self, token_ids, positions):
        return self.body(self, functional.embedding(token_ids, self.table), positions)


def rewritten(body, *passes):
    """Gives the graph, and the sites of the last pass."""
    rewrite = Rewrite(export.trace(Toy(body), torch.device("cpu")), LENGTH, torch.float32)
    for each in (simplify.simplify, *passes):
        sites = each(rewrite)
        rewrite.tidy()
    rewrite.module.recompile()
    return rewrite, sites


def assert_matches(body, sites, *passes):
    rewrite, found = rewritten(body, *passes)
    with ops.running(GraphKernels(PRESETS[LARGE_MODEL]), None):
        torch.testing.assert_close(rewrite.module(TOKENS, POSITIONS), Toy(body)(TOKENS, POSITIONS))
    assert found == sites
    return rewrite


def rms(m, x, power=2, dim=-1):
    return m.gain * (x * torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 1e-5))


def test_simplify_folds_constants_and_keeps_a_slice_that_only_longer_inputs_reach():
    rewrite, _ = rewritten(
        lambda m, x, _: functional.dropout(x.float()[:, :], 0.1, False)[:, :4] * (1 + m.gain)
    )
    left = [node.target for node in rewrite.graph.nodes if node.op == "call_function"]
    assert left == [aten.embedding.default, aten.slice.Tensor, aten.mul.Tensor]


def test_in_place_changes_survive_the_passes():
    def body(m, x, _):
        first = functional.linear(x, m.a)
        x.mul_(2)
        return first + functional.linear(x, m.b)

    assert_matches(body, 0, matmuls.fuse_matmuls)


@pytest.mark.parametrize(("alpha", "sites"), [(1, 1), (2, 0)])
def test_linear(alpha, sites):
    assert_matches(
        lambda m, x, _: torch.addmm(m.gain, x.view(-1, WIDTH), m.a, alpha=alpha).view(x.shape),
        sites,
        simplify.match_linear,
    )


@pytest.mark.parametrize(
    ("body", "sites"),
    [
        (lambda m, x, _: rms(m, x), 1),
        (lambda m, x, _: functional.rms_norm(x, [WIDTH], m.gain, 1e-5), 1),
        (lambda m, x, _: rms(m, x, power=4), 0),
        (lambda m, x, _: rms(m, x.double().sin()), 0),
        (lambda m, x, _: rms(m, x, dim=1), 0),
        (lambda m, x, _: m.gain * ((x + 1) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)), 0),
    ],
)
def test_rms_norm(body, sites):
    assert_matches(body, sites, norm.match_rms_norm)


@pytest.mark.parametrize(
    ("body", "sites"),
    [
        (lambda m, x, _: rms(m, total := x + functional.linear(x.sin(), m.a)) + total, 1),
        (lambda m, x, _: rms(m, x + x.sin()) + x, 1),  # the residual is read again, so it must be copied
        (lambda m, x, _: rms(m, x + x), 1),
        (lambda m, x, _: rms(m, x + m.gain), 0),
        (lambda m, x, _: (total := x + x.sin()).cos() + rms(m, total), 0),
    ],
)
def test_residual_norm(body, sites):
    assert_matches(body, sites, norm.match_rms_norm, norm.fuse_residual)


def test_joined_matmuls_free_their_parts():
    def body(m, x, _):
        return functional.linear(x, m.a) * functional.linear(x, m.b, m.gain)

    rewrite = assert_matches(body, 1, matmuls.fuse_matmuls)
    assert sorted(tuple(each.shape) for each in rewrite.module.buffers()) == [(8, 8), (16,), (16, 8)]


@pytest.mark.parametrize(("activation", "order", "sites"), [("silu", 1, 1), ("silu", -1, 0), ("gelu", 1, 0)])
def test_gated_activation(activation, order, sites):
    def body(m, x, _):
        gate, up = functional.linear(x, m.a).chunk(2, dim=-1)[::order]
        return up * getattr(functional, activation)(gate)

    assert_matches(body, sites, matmuls.match_gated_activation)


def attending(sees=lambda q, k: k <= q, turn=lambda _, *heads: heads, scale=0.5):
    def body(m, x, positions):
        projected = functional.linear(x, torch.cat([m.a, m.b]))
        q, k, v = (part.view(*x.shape[:2], -1, 4).transpose(1, 2) for part in projected.split([8, 4, 4], -1))
        seen = sees(export.probed_positions(LENGTH, "cpu")[:, None], torch.arange(LENGTH))
        out = export.dense_attention(*turn(positions, q, k), v, seen, scale)
        return functional.linear(out.reshape(*x.shape[:2], -1) + x, m.a)

    return body


@pytest.mark.parametrize(
    ("given", "reach"),
    [
        ({}, Reach()),
        ({"scale": 0.25}, Reach(scale=0.25)),
        ({"sees": lambda q, k: (k <= q) & (k > q - 7)}, Reach(window=7)),
        ({"sees": lambda q, k: (k <= q) & (k // 16 == q // 16)}, None),
        ({"sees": lambda q, k: (k <= q) & ((k > q - 7) | (k < 2))}, None),
        ({"sees": lambda q, k: (k <= q) | (k < 20)}, None),
    ],
    ids=["causal", "scaled", "window", "chunked", "sink-tokens", "prefix"],
)
def test_paged_attention_reads_heads_scale_and_window(given, reach):
    if reach is None:
        with pytest.raises(Unserved, match="neither causal nor a sliding window"):
            rewritten(attending(**given), attention.page_attention)
    else:
        rewrite, sites = rewritten(attending(**given), attention.page_attention)
        assert (sites, rewrite.heads, rewrite.reaches) == (1, (2, 1, 4), [reach])


def rope(speeds, sign=-1):
    def turn(positions, *heads):
        angles = positions[..., None] * torch.tensor(speeds)
        cos, sin = angles.cos().unsqueeze(1), angles.sin().unsqueeze(1)
        return [
            x * cos + torch.cat([-x[..., 2:] if sign < 0 else x[..., 2:], x[..., :2]], -1) * sin
            for x in heads
        ]

    return turn


@pytest.mark.parametrize(
    ("turn", "sites"),
    [(rope([1, 0.1, 1, 0.1]), 1), (rope([1, 1, 0.1, 0.1]), 0), (rope([1, 0.1, 1, 0.1], sign=1), 0)],
)
def test_rope_and_then_the_projection(turn, sites):
    rewrite, found = rewritten(attending(turn=turn), attention.page_attention, attention.match_rope)
    assert found == attention.fuse_projection(rewrite) == sites
    if sites:
        expected = torch.tensor([9, 0.9])
        torch.testing.assert_close(rewrite.module.cos_sin[9], torch.cat([expected.cos(), expected.sin()]))


def test_last_tokens_keeps_only_the_wanted_rows():
    rewrite, sites = rewritten(attending(), attention.page_attention, last_tokens.keep_last_tokens)
    with ops.running(GraphKernels(PRESETS[LARGE_MODEL]), lambda _, q, k, v: q):
        every, some = (rewrite.module(TOKENS, POSITIONS, wanted) for wanted in (None, torch.tensor([4, 1])))
    assert sites == 3
    torch.testing.assert_close(some, every[:, [4, 1]])
