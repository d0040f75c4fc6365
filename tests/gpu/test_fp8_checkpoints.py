"""Published fp8 weights stay so on the GPU, and only the rounding of activations adds to their error."""

import pytest

from batchscope.engine.build import LoadedModel
from batchscope.engine.executors.cpu import CpuExecutor
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from tests.gpu.test_experts import usual_errors
from tests.support.fp8_checkpoints import RECIPES, publish_in_fp8
from tests.support.models import decode_greedily, find_checkpoint, random_prompts, save_random_model

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

SHAPE = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
OWN = {
    "llama": {"intermediate_size": 1024},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
}


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("llama", name) for name in ("matrix", "blocks", "compressed outputs", "fbgemm")]
    + [("qwen3_moe", "blocks")],
)
def test_logits_err_no_more_than_their_emulation(tmp_path, kind, recipe):
    save_random_model(tmp_path, kind, **SHAPE, **OWN[kind])
    exact = publish_in_fp8(tmp_path, RECIPES[recipe]).cuda()
    settings = EngineSettings(device=Device.CUDA, model=str(tmp_path), max_kv_tokens=1024, max_batch_size=4)
    model = LoadedModel(settings, print)
    on_gpu, on_cpu = model.build(settings).executor, CpuExecutor(find_checkpoint(str(tmp_path)), settings)
    prompts = random_prompts([1, 17, 65, 200])
    ours, emulated = (
        usual_errors(exact, *decode_greedily(each, settings, prompts, [12, 12, 12, 15])[:2])[0]
        for each in (on_gpu, on_cpu)
    )
    print(f"median relative error: ours {ours:.4f}, emulated {emulated:.4f}")
    assert model.checkpoint.config.is_fp8
    assert 0.5 * emulated < ours < 1.4 * emulated < 0.25
