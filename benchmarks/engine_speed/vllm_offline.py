"""vllm_offline.py JOB RESULT: time batches in vLLM's own Python, which need not have our package.

vLLM's child processes import this file again, which is how they get the patches.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm.utils import network_utils

# torch's rendezvous store would listen on every interface.
network_utils.get_distributed_init_method = lambda ip, port: f"file://{tempfile.mkdtemp()}/store"

from vllm import LLM, SamplingParams  # noqa: E402
from vllm.model_executor.model_loader import dummy_loader  # noqa: E402

JOB = json.loads(Path(sys.argv[1]).read_text())


@torch.no_grad()
def draw_as_we_do(weight: torch.Tensor, *_: Any) -> None:
    """vLLM's own are so small that attention is even and routers are alike, which changes the speed."""
    if weight.is_floating_point() and not weight.is_meta:
        weight.normal_(std=JOB["std"]) if weight.dim() > 1 else weight.fill_(1)


def draw_unless_quantized(layer: torch.nn.Module, *_: Any) -> None:
    """vLLM lists a router under two layers, and would draw over its fp8 weights and scales."""
    weights = layer.state_dict().values()
    if not any(weight.dtype == torch.float8_e4m3fn for weight in weights):
        for weight in weights:
            draw_as_we_do(weight)


@torch.no_grad()
def load_with_our_embedding(loader: Any, model: Any, *rest: Any) -> None:
    load_weights(loader, model, *rest)
    model.model.embed_tokens.weight.normal_(std=JOB["embedding_std"])


dummy_loader.initialize_single_dummy_weight = draw_as_we_do
dummy_loader.initialize_dummy_weights = draw_unless_quantized
load_weights = dummy_loader.DummyModelLoader.load_weights
dummy_loader.DummyModelLoader.load_weights = load_with_our_embedding


def run(llm: Any, prompts: list[list[int]], osl: int) -> dict[str, float]:
    greedy = SamplingParams(temperature=0, max_tokens=osl, ignore_eos=True, detokenize=False)
    start_s = time.perf_counter()
    done = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    seconds, replies = time.perf_counter() - start_s, [each.outputs[0] for each in done]
    result = {"tokens_per_s": sum(len(reply.token_ids) for reply in replies) / seconds}
    if replies[0].routed_experts is not None:
        # By token of the replies and layer, then request and rank.
        chosen = np.stack([reply.routed_experts[1 - osl :] for reply in replies], axis=2)
        result["experts"] = float(np.mean([len(np.unique(layer)) for step in chosen for layer in step]))
    return result


if __name__ == "__main__":
    llm = LLM(load_format="dummy", skip_tokenizer_init=True, enable_prefix_caching=False, **JOB["settings"])
    Path(sys.argv[2]).write_text(json.dumps([run(llm, prompts, JOB["osl"]) for prompts in JOB["batches"]]))
