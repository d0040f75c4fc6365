"""The autodeploy backend on a GPU, and the capture of CUDA graphs."""

import pytest
import torch

from batchscope.records.choices import Device, RmsNorm
from tests.gpu.test_cuda import EDGE_LENGTHS, EDGE_OUTPUTS, SETTINGS, check_logits
from tests.support.autodeploy import FAMILIES, deployed
from tests.support.models import save_random_model

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]  # the first run compiles kernels

SHAPE = {"hidden_size": 256, "intermediate_size": 512}  # so heads of 64


def check(folder, kind, lengths=EDGE_LENGTHS, outputs=EDGE_OUTPUTS, **given):
    reference = save_random_model(folder, kind, **SHAPE, **FAMILIES[kind])
    core, settings = deployed(folder, device=Device.CUDA, **SETTINGS | given)
    check_logits(core.executor, settings, reference, folder, lengths, outputs)
    return core.info


@pytest.mark.parametrize("kind", FAMILIES)
def test_logits_of_each_family(tmp_path, kind):
    info = check(tmp_path, kind)
    assert (info.rmsnorm, info.passes["paged_attention"], info.max_graph_batch_size) == ("triton", 2, 32)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_logits_on_a_long_prompt(tmp_path, kind):
    check(tmp_path, kind, [20, 6000, 40], [40, 20, 30], max_num_tokens=2048)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("rmsnorm", [RmsNorm.FLASHINFER, RmsNorm.TORCH])
def test_each_rmsnorm(tmp_path, kind, rmsnorm):
    assert check(tmp_path, kind, rmsnorm=rmsnorm).rmsnorm is rmsnorm


@pytest.mark.parametrize("given", [{"compile": True}, {"cuda_graphs": False}, {"fusion": False}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_other_settings(tmp_path, kind, given):
    assert check(tmp_path, kind, **given).compile == ("compile" in given)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_graph_reads_each_of_its_inputs_afresh(count):
    from batchscope.engine.executors.cuda_graphs import capture

    def forward(*inputs):
        return sum(each * 10**index for index, each in enumerate(inputs))

    buffers, out = torch.zeros(count, 32, 16, device="cuda"), torch.zeros(32, 16, device="cuda")
    graphs = capture(forward, [list(buffers[:, :rows]) for rows in (32, 4)], out)
    for graph, rows in zip(graphs, (32, 4), strict=True):
        for changed in buffers:
            changed.random_(1, 10)
            graph.replay()
            assert torch.equal(out[:rows], forward(*buffers[:, :rows]))
