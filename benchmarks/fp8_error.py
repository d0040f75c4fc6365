"""Measure what --quant fp8 does to a model's predictions, against bfloat16.

Both read the same passages of Python's reference manual, token by token, whatever they predict.

    python -m benchmarks.fp8_error [cpu|cuda] [MODEL]
"""

import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from batchscope.engine.build import build_core, release_device_memory
from batchscope.engine.scheduling.request import Request
from batchscope.engine.text.tokenizer import tokenizer_for
from batchscope.records.choices import Device, Dtype, Quant
from batchscope.records.settings import EngineSettings
from batchscope.terminal import notify
from benchmarks.commands import print_table

PASSAGES, PROMPT_TOKENS, SCORED_TOKENS = 32, 128, 64


def predict(settings: EngineSettings) -> tuple[Tensor, Tensor]:
    """The logits at each scored position, and the tokens that really come next."""
    core, checkpoint = build_core(settings, None, notify)
    tokenizer = tokenizer_for(checkpoint.folder, checkpoint.config.vocab_size)
    texts = (tokenizer.encode(" ".join(text.split())) for text in sorted(set(topics.values())))
    passages = [tokens for tokens in texts if len(tokens) >= PROMPT_TOKENS + SCORED_TOKENS][:PASSAGES]
    for number, tokens in enumerate(passages):
        core.scheduler.add(Request(number, tokens[:PROMPT_TOKENS], SCORED_TOKENS))
    executor: Any = core.executor
    logits, targets = [], []
    while core.busy:
        plan = core.scheduler.schedule()
        logits.append(executor.logits(plan).float().cpu())
        following = [passages[each.request.id][len(each.tokens) - 1] for each in plan.yielding]
        core.scheduler.complete(plan, following)
        targets += following
    info = core.info
    del core, executor
    release_device_memory(info.device)
    return torch.cat(logits), torch.tensor(targets)


def main(device: str = "cpu", model: str | None = None) -> None:
    kinds = [(Dtype.BFLOAT16, Quant.NONE), (Dtype.FLOAT16, Quant.NONE), (Dtype.BFLOAT16, Quant.FP8)]
    rows, base = [], None
    for dtype, quant in kinds:
        logits, targets = predict(
            EngineSettings(device=Device(device), model=model, dtype=dtype, quant=quant)
        )
        base = logits if base is None else base
        ours, theirs = logits.log_softmax(dim=1), base.log_softmax(dim=1)
        rows.append(
            [
                dtype if quant is Quant.NONE else quant,
                f"{torch.nn.functional.nll_loss(ours, targets).exp():,.2f}",
                f"{(logits.argmax(dim=1) == base.argmax(dim=1)).float().mean():.1%}",
                f"{(theirs.exp() * (theirs - ours)).sum(dim=1).mean():.4f}",
                f"{((logits - base).norm(dim=1) / base.norm(dim=1)).mean():.3f}",
            ]
        )
    print(f"{len(targets):,} positions\n")
    print_table(
        ["Type", "Perplexity", "Same top token", "KL divergence, nats", "Relative error of logits"], rows
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
