"""SmolLM2 on the CUDA executor, against transformers. A trained model has outliers that random ones lack."""

from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM

from batchscope.engine.models.checkpoint import SMALL_MODEL
from batchscope.engine.text.tokenizer import tokenizer_for
from batchscope.records.choices import Dtype, Policy
from tests.gpu.test_cuda import build
from tests.support.models import decode_greedily, find_checkpoint, last_logits

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]


@pytest.mark.parametrize(
    ("lengths", "settings", "happened"),
    [
        ([5, 33, 200, 3000], {}, lambda plan: len(plan.generation) == 4),
        ([5, 33, 200, 700], {"max_num_tokens": 96}, lambda plan: any(x.start for x in plan.context)),
        ([40] * 4, {"policy": Policy.MAX_UTILIZATION, "max_kv_tokens": 224}, lambda plan: plan.num_paused),
        ([60], {"dtype": Dtype.FLOAT16}, bool),
    ],
    ids=["batched", "chunked", "preempted", "alone in float16"],
)
def test_logits_err_no_more_than_transformers_in_16_bits(lengths, settings, happened):
    checkpoint = find_checkpoint(SMALL_MODEL)
    encode = tokenizer_for(checkpoint.folder, checkpoint.config.vocab_size).encode
    texts = sorted(set(topics.values()), key=len)[-len(lengths) :]
    prompts = [encode(text)[:length] for text, length in zip(texts, lengths, strict=True)]
    executor, settings = build(checkpoint, max_batch_size=4, **settings)
    tokens, logits, plans = decode_greedily(executor, settings, prompts, [48] * len(prompts))
    exact, theirs = (
        torch.cat([last_logits(model, sequence, 48) for sequence in tokens])
        for dtype in (torch.float32, getattr(torch, executor.dtype))
        for model in [AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype).cuda()]
    )
    ours = torch.cat(logits)
    error, allowed = (((x - exact).norm(dim=1) / exact.norm(dim=1)).mean() for x in (ours, theirs))
    same, usual = ((x.argmax(dim=1) == exact.argmax(dim=1)).sum() for x in (ours, theirs))
    print(f"mean error {error:.4f}, transformers {allowed:.4f}; same token {same} and {usual} of {len(ours)}")
    assert (error <= 1.25 * allowed, same >= 0.93 * len(ours), any(map(happened, plans))) == (True,) * 3
