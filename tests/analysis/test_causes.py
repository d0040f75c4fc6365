"""The causes of wasted work and of slow steps: an incident of each, beside a near miss."""

from pathlib import Path

import pytest

from tests.support.lines import sglang_decode, vllm, vllm_run
from tests.support.reading import findings_of, top

NVIDIA_SMI = Path(__file__).parents[1] / "data" / "nvidia-smi"  # a healthy H100, at its power cap
BUSY = vllm_run(*[(24, 0, 20)] * 4)
PROMPTS = vllm_run(*[(8, 0, 20)] * 4, prompt=20_000, output=200)
SHARED = "vllm bench serve --dataset-name random --random-prefix-len {} --random-input-len 200"
CLOCKS = "index, utilization.gpu [%], clocks.sm [MHz], clocks.max.sm [MHz], clocks_event_reasons.active"
SLOW_LINK = "WARNING Custom allreduce is disabled because it's not supported on more than two PCIe-only GPUs."


def drafting(running, length):
    rates = "0.500, 0.200, 0.100, 0.050, Avg"
    line = f"SpecDecoding metrics: Mean acceptance length: {length}, Per-position acceptance rate: {rates}"
    return [each for at in (0, 10, 20) for each in (vllm(running, 0, 20, at=at), line)]


def hit_rates(*percents):
    return [
        vllm(60, 0, 30, prompt=120.0 * (100 - percent), output=1500, at=200 * part + 10 * n).replace(
            "rate: 3.0", f"rate: {percent}.0"
        )
        for part, percent in enumerate(percents)
        for n in range(20)
    ]


def transferring(count, queue):
    return [f"{sglang_decode(6, queue, 0.1, at=at)}, #transfer-req: {count}" for at in range(4)]


def pods(*loads):
    return [
        f"[pod/llm-{pod}/main] {vllm(running, waiting, 20, at=at)}"
        for at in range(0, 60, 10)
        for pod, (running, waiting) in enumerate(loads)
    ]


def curves(column, first, second, gain):
    rows = [f"{name},{n},{n * speed}" for name, speed in ((first, 50), (second, 50 * gain)) for n in (1, 8)]
    return [f"{column},clients,output tokens/s", *rows]


INCIDENTS = {
    "the cache is off": (
        "prefix_cache_missed",
        ["vllm serve m --no-enable-prefix-caching", SHARED.format(4000), *PROMPTS],
        ["vllm serve m --no-enable-prefix-caching", SHARED.format(0), *PROMPTS],
    ),
    "the cache misses": ("prefix_cache_missed", [SHARED.format(4000), *PROMPTS], PROMPTS),
    "the hit rate collapses": ("prefix_cache_missed", hit_rates(85, 3), hit_rates(85, 80)),
    "poor drafts": ("speculation_wasted", drafting(200, 1.3), drafting(4, 3.9)),
    "drafts in a table": (
        "speculation_wasted",
        curves("model", "eagle", "no eagle", 1.5),
        curves("model", "eagle", "no eagle", 0.7),
    ),
    "one adapter at a time": (
        "adapter_cap",
        ["vllm serve m --enable-lora", *vllm_run((5, 40, 9), (7, 38, 9), more="Deferred: 37 reqs, ")],
        ["vllm serve m --enable-lora", *vllm_run((5, 40, 98), (7, 38, 99), more="Deferred: 0 reqs, ")],
    ),
    "layers on the CPU": (
        "weights_offloaded",
        ["load_tensors: offloaded 20/33 layers to GPU"],
        ["load_tensors: offloaded 33/33 layers to GPU"],
    ),
    "weights on the host": (
        "weights_offloaded",
        ["vllm serve m --cpu-offload-gb 10", *BUSY],
        ["vllm serve m --cpu-offload-gb 0", *BUSY],
    ),
    "KV in transit": ("kv_transfer_bound", transferring(50, 0), transferring(1, 50)),
    "PCIe": (
        "interconnect_bound",
        ["vllm serve m -tp 4", SLOW_LINK, *BUSY],
        ["vllm serve m -tp 4", *BUSY],
    ),
    "more GPUs, less throughput": (
        "interconnect_bound",
        curves("GPU", "tp4", "tp2", 1.3),
        curves("GPU", "tp4", "tp2", 0.6),
    ),
    "a hot card": (
        "device_throttled",
        [CLOCKS, "0, 99 %, 1950 MHz, 1980 MHz, 0x0", "1, 99 %, 1400 MHz, 1980 MHz, 0x20"],
        [CLOCKS, "0, 99 %, 1950 MHz, 1980 MHz, 0x0", "1, 0 %, 345 MHz, 1980 MHz, 0x1"],
    ),
    "skewed routing": ("replica_imbalance", pods((60, 0), (4, 0)), pods((34, 0), (30, 0))),
}


@pytest.mark.parametrize("name", INCIDENTS)
def test_an_incident_is_named_first(name):
    cause, incident, _ = INCIDENTS[name]
    assert top(*incident).cause == cause


@pytest.mark.parametrize("name", INCIDENTS)
def test_a_near_miss_is_not_named(name):
    cause, _, near_miss = INCIDENTS[name]
    findings = findings_of(*near_miss)
    assert findings and cause not in [each.cause for each in findings]


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("the cache is off", "--no-enable-prefix-caching"),
        ("poor drafts", "--speculative-config"),
        ("one adapter at a time", "--max-loras"),
    ],
)
def test_the_fix_changes_the_option_and_gains(name, option):
    finding = top(*INCIDENTS[name][1])
    assert option in (*finding.change.set, *finding.change.remove)
    assert finding.predicted_gain.throughput_ratio.best > 1.1


@pytest.mark.parametrize("path", sorted(NVIDIA_SMI.iterdir()), ids=lambda path: path.name)
def test_a_healthy_card_is_not_throttled(path):
    (finding,) = findings_of(*path.read_text().splitlines(), *BUSY)
    assert finding.cause == "healthy"
    is_timed = path.stem.startswith("matmul") and path.stem != "matmul-table"
    assert (
        any(each.startswith("throttling: a busy GPU runs at 1,3") for each in finding.ruled_out) == is_timed
    )


@pytest.mark.parametrize("name", ["matmul-query.csv", "matmul-report.txt"])
def test_the_same_card_at_a_third_of_its_clock_is(name):
    text = (NVIDIA_SMI / name).read_text()
    for clock in ("1320", "1335", "1350", "1365", "1380"):
        text = text.replace(f"{clock} MHz", "660 MHz")
    finding = top(*text.splitlines(), *BUSY)
    assert finding.summary == "the GPU runs at 660 MHz under load, and can run at 1,980"
