"""Settings from commands, manifests and configs."""

import pytest

from batchscope.records.choices import Policy
from tests.support import lines
from tests.support.reading import read, settings_of, top
from tests.support.records import triton_line

COMPOSE = """\
services:
  llm:
    image: vllm/vllm-openai:v0.6.1
    environment:
      - SEQS=12
    command: >
      --model m
      --max-num-seqs ${SEQS} --enforce-eager
"""
KUBERNETES = """\
apiVersion: apps/v1
kind: Deployment
spec:
  template:
    spec:
      containers:
        - name: tgi
          image: ghcr.io/huggingface/text-generation-inference:2.0.4
          args: ["--model-id", "m", "--max-batch-prefill-tokens=1024"]
          env:
            - name: MAX_BATCH_SIZE
              value: "4"
"""
OPTIONS = """\
max_batch_size: 64
cuda_graph_config:
  max_batch_size: 8
kv_cache_config:
  max_tokens: 4096
scheduler_config:
  capacity_scheduler_policy: MAX_UTILIZATION
"""


def pbtxt(**parameters):
    blocks = (
        f'parameters: {{\n key: "{k}"\n value: {{ string_value: "{v}" }}\n}}' for k, v in parameters.items()
    )
    head = 'name: "tensorrt_llm"\nmax_batch_size: 64\nmodel_transaction_policy { decoupled: True }'
    return "\n".join([head, *blocks])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("vllm serve m --max-num-seqs=8 --max_model_len 32k", {"max_batch_size": 8, "max_seq_len": 32_000}),
        (
            'N=${N:-16}\nFLAGS="--max-num-seqs $N"\npython -m vllm.entrypoints.openai.api_server \\\n'
            "  $FLAGS \\\n  --max-num-batched-tokens $((N * 32))  # --max-num-seqs 99",
            {"max_batch_size": 16, "max_num_tokens": 512},
        ),
        (
            "ARGS=(\n --max-running-requests 24 # few\n --disable-cuda-graph\n)\n"
            'python3 -m sglang.launch_server --model m "${ARGS[@]}" > log 2>&1 &',
            {"max_batch_size": 24, "cuda_graphs": False},
        ),
        (
            "docker run --gpus all -e MAX_CONCURRENT_REQUESTS=4 -p 80:80 "
            "ghcr.io/huggingface/text-generation-inference:3.0.1 --model-id m --max-batch-total-tokens 9000",
            {"frontend_limit": 4, "kv_token_cap": 9000, "version": (3, 0, 1)},
        ),
        (
            "docker run img bash -c 'llama-server -m m.gguf -np 2 -c 4096'",
            {"max_batch_size": 2, "kv_token_cap": 4096},
        ),
        ('Environment="N=2"\nExecStart=/opt/bin/vllm serve m --max-num-seqs ${N}', {"max_batch_size": 2}),
        ('[ -z "$N" ] && N=2\nvllm serve m --max-num-seqs $N', {"max_batch_size": 2}),
        ('N=64\n[ -n "$TINY" ] && N=1\nvllm serve m --max-num-seqs $N', {"max_batch_size": None}),
        ("if x; then\n N=1\nelse\n N=9\nfi\nvllm serve m --max-num-seqs $N", {"max_batch_size": None}),
        ("llama-server -m m.gguf -np -1", {"max_batch_size": 4}),
        (KUBERNETES.replace("spec:", "spec:\n  replicas: 8", 1), {"replicas": 8}),
        ("llama-server -m m.gguf -np 2 -nocb", {"policy": Policy.STATIC_BATCH}),
        ('CMD ["vllm", "serve", "m", "--max-num-seqs", "3"]', {"max_batch_size": 3}),
        ("trtllm-serve m --max_batch_size 4", {"max_batch_size": 4, "max_num_tokens": 8192}),
        (
            "trtllm-build --checkpoint_dir c --max_batch_size 32\npython3 tools/fill_template.py -i "
            "tensorrt_llm/config.pbtxt triton_max_batch_size:64,max_tokens_in_paged_kv_cache:2560,"
            "batching_strategy:V1",
            {"max_batch_size": 32, "kv_token_cap": 2560, "policy": Policy.STATIC_BATCH},
        ),
        (COMPOSE, {"max_batch_size": 12, "cuda_graphs": False, "version": (0, 6, 1)}),
        (KUBERNETES, {"max_batch_size": 4, "max_num_tokens": 1024, "chunked_prefill": False}),
        (
            OPTIONS,
            {
                "max_batch_size": 64,
                "max_graph_batch_size": 8,
                "kv_token_cap": 4096,
                "policy": Policy.MAX_UTILIZATION,
            },
        ),
        (
            pbtxt(max_tokens_in_paged_kv_cache=2560, kv_cache_free_gpu_mem_fraction="${fraction}"),
            {"kv_token_cap": 2560, "kv_fraction": None, "max_batch_size": None},
        ),
        (  # the backend overrides it for a decoupled model without chunking
            pbtxt(gpt_model_type="inflight_fused_batching", batch_scheduler_policy="max_utilization"),
            {"policy": Policy.GUARANTEED_NO_EVICT},
        ),
        (
            'name: "tensorrt_llm_bls"\ninstance_group [\n {\n  count: 1\n  kind: KIND_CPU\n }\n]',
            {"frontend_limit": 1},
        ),
    ],
)
def test_settings_are_read(text, expected):
    for paste in (
        text,
        text.replace(" ", "\xa0"),
        f"Here's how I start it:\n```\n{text}\n```\nWhat's wrong?",
    ):
        settings = settings_of(paste)
        assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "name", "default"),
    [
        ("pip install tensorrt_llm==0.9.0\ntrtllm-build --output_dir e", "max_batch_size", 1),
        ("pip install tensorrt_llm==0.11.0\ntrtllm-build --output_dir e", "max_batch_size", 256),
        ("pip install tensorrt_llm==0.16.0\ntrtllm-build --output_dir e", "max_batch_size", 2048),
        ("pip install vllm==0.6.1\nvllm serve m --enable-chunked-prefill", "max_num_tokens", 512),
        ("pip install vllm==0.7.0\nvllm serve m --enable-chunked-prefill", "max_num_tokens", 2048),
        ("python -m sglang.launch_server --speculative-algorithm EAGLE", "max_batch_size", 48),
        ("text-generation-launcher --model-id m", "frontend_limit", 128),
        ("./server -m m.gguf -c 4096", "max_batch_size", 1),
    ],
)
def test_each_versions_default(text, name, default):
    settings = settings_of(text)
    assert (getattr(settings, name), "the default" in settings.source_of(name)) == (default, True)


@pytest.mark.parametrize("flags", ["--max-num-seqs $SEQS", "$EXTRA_ARGS --port 1", "--config other.yaml"])
def test_what_cannot_be_seen_gets_no_default(flags):
    assert settings_of(f"vllm serve m --max-model-len 99 {flags}").max_batch_size is None


def test_nothing_is_run(tmp_path):
    made = tmp_path / "made"
    read(f"touch {made}\nvllm serve m --max-num-seqs $(touch {made}) --port `touch {made}`")
    read(f"args: !!python/object/apply:os.system ['touch {made}']")
    assert not made.exists()


def test_prose_that_names_a_program_is_no_launch():
    assert not read("We tried vllm serve and then llama-server, and both were slow.").logs
    assert not read('INFO Received request 1: prompt: "run vllm serve m --max-num-seqs 1", params: x').logs


def test_what_was_logged_outweighs_what_was_asked():
    finding = top("trtllm-build --max_batch_size 256", triton_line(active=8, scheduled=8, cap=8, blocks=6000))
    assert "max_batch_size is 8 (logged at log:2)" in finding.evidence[0]
    assert "max_batch_size is 8 (logged at log:2), not 256 (set at log:1)" in finding.evidence


def test_a_limit_that_the_log_passes_is_dropped():
    finding = top("vllm serve m --max-num-seqs 4", lines.vllm(30, 0, 9))
    assert finding.cause == "healthy"
    assert "--max-num-seqs cannot be 4 (set at log:1): the log shows 30" in finding.evidence
