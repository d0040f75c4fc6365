"""Record a real vLLM on a GPU, before and after each change: python -m benchmarks.real_servers.h100

It needs a Python that has vLLM. A start takes a minute or two, so each server takes several loads.
The weights are random, so what speculation gains here says nothing of real text.
"""

import argparse
import subprocess
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from msgspec import structs

from batchscope.records.finding import Change
from benchmarks.real_servers.measure import measure
from benchmarks.real_servers.recording import HEALTHY, RECORDINGS, Attempt, Case, Recording, Store
from tests.servers.recipes import Setup
from tests.servers.rig import prepared, running

LOADS = {
    "few": "--concurrency 4 --isl 256 --osl 256 --duration 8",
    "chat": "--concurrency 1,64 --isl 512 --osl 128 --duration 9",
    "short": "--concurrency 1,128 --isl 128 --osl 128 --duration 8",
    "long": "--concurrency 1,32 --isl 4096 --osl 128 --duration 12",
    "decode": "--concurrency 96 --isl 128 --osl 384 --duration 14",
    "open": "--rate 30 --isl 512 --osl 128 --duration 15",
}
_OF_TURNS = {
    "agents": "--scenario coding-agent --concurrency 8 --duration 45",
    "cliff": "--scenario coding-agent --concurrency 8,12,16,20 --duration 36",
}
_LONG: dict[str, str | None] = {"--max-model-len": "131072", "--enable-prompt-tokens-details": None}
_MISSED = ("prefix_cache_missed",)
_NGRAM = '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 4}'


@dataclass(frozen=True)
class Server:
    loads: str
    settings: dict[str, str | None] = field(default_factory=dict)
    causes: tuple[str, ...] = HEALTHY
    after: tuple[str, ...] = ("default",)  # the servers that it is changed into
    model: str = "llama-8b"
    reason: str | None = None

    @property
    def setup(self) -> Setup:
        return Setup("vllm-gpu", {"--max-model-len": "8192", **self.settings}, model=self.model)


SERVERS = {
    "default": Server(" ".join(LOADS), after=("fp8", "ngram")),
    "seqs24": Server("short decode open", {"--max-num-seqs": "24"}, ("batch_size_cap",)),
    "budget128": Server(
        "chat open", {"--max-num-batched-tokens": "128", "--max-num-seqs": "128"}, ("token_budget_cap",)
    ),
    "graphs8": Server("chat short", {"--max-cudagraph-capture-size": "8"}, ("host_bound",)),
    "eager": Server("few chat", {"--enforce-eager": None}, ("host_bound",)),
    "blocks1024": Server(
        "decode long", {"--num-gpu-blocks-override": "1024"}, ("kv_pool_exhausted", "preemption_thrash")
    ),
    "fp8": Server("few chat long", {"--quantization": "fp8"}, after=()),
    "ngram": Server("few chat", {"--speculative-config": _NGRAM}, after=()),
    "moe": Server("chat short", after=(), model="qwen3-30b-a3b"),
    "moe-seqs16": Server(
        "chat short", {"--max-num-seqs": "16"}, ("batch_size_cap",), after=("moe",), model="qwen3-30b-a3b"
    ),
    "long": Server("agents cliff", _LONG, after=()),
    "long-no-cache": Server(
        "agents", _LONG | {"--no-enable-prefix-caching": None}, _MISSED, ("long",), reason="cache_off"
    ),
    "long-blocks8400": Server(
        "agents", _LONG | {"--num-gpu-blocks-override": "8400"}, _MISSED, ("long",), reason="eviction"
    ),
}


def record(name: str, store: Store) -> None:
    server = SERVERS[name]
    card = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    measured_on = f"vLLM {version('vllm')} with random weights, on one {card.splitlines()[0]}"
    with tempfile.TemporaryDirectory() as scratch, running(prepared(server.setup, Path(scratch, name))) as up:
        start_up = up.log.read_bytes()
        for load in server.loads.split():
            case = Case(
                name=f"{name}--{load}",
                setup=server.setup,
                load=(LOADS | _OF_TURNS)[load],
                causes=server.causes,
                reason=server.reason,
                crosses_cliff=load == "cliff",
            )
            measured = measure(up, case, start_up)
            store.write_evidence(case.name, measured.evidence)
            store.write(Recording(case=case, measured_on=measured_on, figures=measured.figures))
            print(f"{case.name}: {measured.figures.output_tokens_per_s:,.0f} output tokens/s", flush=True)


def pair(store: Store) -> None:
    """Gives each recording the figures of the same load on the servers that it is changed into."""
    recordings = {name: store.read(name) for name in store.names()}
    for name, before in recordings.items():
        server, load = name.split("--")
        afters = [recordings[key] for to in SERVERS[server].after if (key := f"{to}--{load}") in recordings]
        attempts = [
            Attempt(change=_between(before.case.setup, after.case.setup), figures=after.figures)
            for after in afters
        ]
        case = structs.replace(before.case, causes=SERVERS[server].causes)
        store.write(structs.replace(before, case=case, attempts=attempts))


def _between(before: Setup, after: Setup) -> Change:
    return Change(
        set=dict(after.settings.items() - before.settings.items()),
        remove=[name for name in before.settings if name not in after.settings],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="*", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--out", type=Path, default=RECORDINGS / "h100")
    arguments = parser.parse_args()
    for name in arguments.servers:
        record(name, Store(arguments.out))
    pair(Store(arguments.out))


if __name__ == "__main__":
    main()
