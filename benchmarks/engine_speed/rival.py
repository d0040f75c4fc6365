"""Run batches through vLLM, on a preset's shape with random weights."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from batchscope.engine.models.checkpoint import PRESETS, find_source
from batchscope.engine.models.tensors import RandomTensors
from batchscope.records.choices import Quant
from batchscope.workflows.tuning import process_group
from tests.servers.rig import require_loopback

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
_USUAL_GRAPH_ROWS = 512
_POLL_S = 3


def run_vllm(
    python: str, preset: str, quant: Quant, batches: list[list[list[int]]], osl: int, **more: Any
) -> list[dict[str, float]]:
    """Its defaults, with graphs for the largest batch. In fp8 its KV cache is so too, as ours is."""
    config, largest = find_source(preset).data, max(map(len, batches))
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model": folder,
            "dtype": "bfloat16",
            "max_model_len": osl + max(len(prompt) for batch in batches for prompt in batch),
            **({"max_cudagraph_capture_size": -(-largest // 16) * 16} if largest > _USUAL_GRAPH_ROWS else {}),
            **({"quantization": "fp8", "kv_cache_dtype": "fp8"} if quant is Quant.FP8 else {}),
            **more,
        }
        model, job, result, log = (Path(folder, name) for name in ("config.json", "job", "result", "log"))
        model.write_text(json.dumps(config | {"architectures": [_ARCHITECTURES[config["model_type"]]]}))
        stds = {"std": RandomTensors.STD, "embedding_std": RandomTensors.embedding_std(PRESETS[preset])}
        job.write_text(json.dumps({"settings": settings, "batches": batches, "osl": osl, **stds}))
        words = [python, str(Path(__file__).with_name("vllm_offline.py")), str(job), str(result)]
        path = os.pathsep.join([str(Path(python).absolute().parent), os.environ["PATH"]])  # for its ninja
        environment = os.environ | _ENVIRONMENT | {"PATH": path}
        with (
            log.open("wb") as output,
            process_group.running(words, output.fileno(), env=environment) as process,
        ):
            while process.poll() is None and not result.exists():
                require_loopback(process.pid)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_S)
        if not result.exists():
            sys.exit(f"vLLM failed:\n{log.read_text(errors='replace')[-6000:]}")
        results: list[dict[str, float]] = json.loads(result.read_text())
        return results
