"""Faults and healthy set-ups, with the machine's speed, the load and the settings drawn from a seed."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from batchscope.records.finding import Change
from benchmarks.real_servers.recording import HEALTHY, Case
from tests.servers.recipes import Setup

_LEVEL_S, _OPEN_LEVEL_S = 8, 12
_BLOCK_TOKENS, _KV_BYTES_PER_TOKEN, _MODEL_GIB = 64, 128 << 10, 18  # of vLLM's stand-in
_POOL = ("kv_pool_exhausted", "preemption_thrash")
_SGLANG_POOL = {"--max-total-tokens": "100000"}  # it is real memory, and would take most of the machine's


@dataclass
class Draft:
    """A healthy set-up, which a fault then alters."""

    draw: random.Random
    step_ms: float
    token_ms: float
    clients: int
    isl: int
    osl: int
    prefix_tokens: int = 0
    settings: dict[str, str | None] = field(default_factory=dict)
    machine: dict[str, str] = field(default_factory=dict)
    causes: tuple[str, ...] = HEALTHY
    cure: Change | None = None
    capacity_per_s: float = 0.0  # roughly; an open loop's rate is set from it

    def share_of_clients(self) -> int:
        """Draws how many may run."""
        running = max(2, round(self.clients * self.draw.uniform(0.12, 0.35)))
        self.run_at_most(running)
        return running

    def run_at_most(self, running: int) -> None:
        request_ms = self.osl * self.step_ms / running + (self.isl + self.osl) * self.token_ms
        self.capacity_per_s = 1e3 / request_ms

    def set(self, name: str, value: object, *causes: str, cure: object = None) -> None:
        self.settings[name], self.causes = None if value is None else str(value), causes
        self.cure = Change(remove=[name]) if cure is None else Change(set={name: str(cure)})


Fault = Callable[[Draft], None]


def healthy(draft: Draft) -> None:
    draft.run_at_most(draft.clients // 4)


def batch_limit(name: str, cause: str = "batch_size_cap") -> Fault:
    return lambda draft: draft.set(name, draft.share_of_clients(), cause)


def rust_front_end(draft: Draft) -> None:
    draft.settings["VLLM_USE_RUST_FRONTEND"] = "1"
    batch_limit("--max-num-seqs")(draft)


def _small_pool_tokens(draft: Draft) -> int:
    draft.isl, draft.osl = draft.draw.randint(256, 400), draft.draw.randint(48, 96)
    return max(1200, draft.share_of_clients() * (draft.isl + draft.osl))


def block_override(draft: Draft) -> None:
    draft.settings["--max-model-len"] = "1024"
    draft.set("--num-gpu-blocks-override", _small_pool_tokens(draft) // _BLOCK_TOKENS, *_POOL)


def pool_bytes(draft: Draft) -> None:
    draft.settings["--max-model-len"] = "1024"
    draft.set("--kv-cache-memory-bytes", _small_pool_tokens(draft) * _KV_BYTES_PER_TOKEN, *_POOL)


def low_fraction(draft: Draft) -> None:
    card_gib = draft.draw.choice((24, 32, 40))
    pool_gib = _small_pool_tokens(draft) * _KV_BYTES_PER_TOKEN / 2**30
    draft.machine["STANDIN_CARD_GIB"], draft.settings["--max-model-len"] = str(card_gib), "1024"
    draft.set("--gpu-memory-utilization", round((_MODEL_GIB + pool_gib) / card_gib, 4), *_POOL)


def pool_tokens(draft: Draft) -> None:
    cure = _SGLANG_POOL["--max-total-tokens"]
    draft.set("--max-total-tokens", _small_pool_tokens(draft), *_POOL, cure=cure)


def token_budget(name: str) -> Fault:
    def fault(draft: Draft) -> None:
        draft.isl, draft.osl = draft.draw.randint(400, 800), draft.draw.randint(16, 32)
        draft.clients, tokens = min(draft.clients, 32), draft.draw.choice((48, 64, 80, 96))
        steps = (draft.isl + draft.osl) / tokens
        draft.capacity_per_s = 1e3 / (steps * (draft.step_ms + tokens * draft.token_ms))
        draft.set(name, tokens, "token_budget_cap")

    return fault


def no_prefix_cache(name: str) -> Fault:
    def fault(draft: Draft) -> None:
        draft.isl, draft.osl = draft.draw.randint(1200, 2000), draft.draw.randint(16, 32)
        draft.prefix_tokens, draft.clients = (
            round(draft.isl * draft.draw.uniform(0.85, 0.97)),
            min(draft.clients, 24),
        )
        draft.run_at_most(draft.clients)
        draft.set(name, None, "prefix_cache_missed")

    return fault


def slow_stage(stage: str) -> Fault:
    """Triton runs one request at a time in each instance of a model."""

    def fault(draft: Draft) -> None:
        draft.clients, draft.osl = min(draft.clients, 24), draft.draw.randint(24, 48)
        draft.share_of_clients()
        calls = draft.osl if stage == "post" else 1
        draft.machine[f"STANDIN_{stage.upper()}_MS"] = f"{1e3 / draft.capacity_per_s / calls:.1f}"
        draft.set(f"{stage}processing_instance_count", 1, "frontend_serialized", cure=8)

    return fault


def slots(name: str, *, is_fault: bool) -> Fault:
    """These servers run the model itself, on one core."""

    def fault(draft: Draft) -> None:
        draft.clients = draft.draw.randint(6, 12) if is_fault else draft.draw.randint(2, 4)
        draft.isl, draft.osl = draft.draw.randint(12, 24), draft.draw.randint(24, 48)
        if is_fault:
            draft.set(name, 1, "batch_size_cap", cure=draft.clients)
        else:
            draft.settings[name] = "4"

    return fault


# A server, a fault, and its loops: closed or open, and over gRPC where that is said.
_TABLE: list[tuple[str, str, Fault, str]] = [
    ("vllm", "seqs", batch_limit("--max-num-seqs"), "closed open"),
    ("vllm", "active-seqs", batch_limit("--max-num-active-seqs"), "closed open"),
    ("vllm", "queued-reqs", batch_limit("--max-num-queued-reqs", "frontend_serialized"), "open"),
    ("vllm", "rust-seqs", rust_front_end, "closed"),
    ("vllm", "blocks", block_override, "closed open"),
    ("vllm", "pool-bytes", pool_bytes, "closed"),
    ("vllm", "fraction", low_fraction, "closed open"),
    ("vllm", "budget", token_budget("--max-num-batched-tokens"), "closed open"),
    ("vllm", "no-prefix-cache", no_prefix_cache("--no-enable-prefix-caching"), "closed open"),
    ("vllm", "healthy", healthy, "closed open"),
    ("sglang", "running", batch_limit("--max-running-requests"), "closed open"),
    ("sglang", "pool", pool_tokens, "closed open"),
    ("sglang", "chunk", token_budget("--chunked-prefill-size"), "closed open"),
    ("sglang", "no-prefix-cache", no_prefix_cache("--disable-radix-cache"), "closed"),
    ("sglang", "healthy", healthy, "closed open"),
    ("triton", "pre", slow_stage("pre"), "closed open closed-grpc"),
    ("triton", "post", slow_stage("post"), "closed closed-grpc open-grpc"),
    ("triton", "healthy", healthy, "closed open closed-grpc open-grpc"),
    ("llamacpp", "slots", slots("--parallel", is_fault=True), "closed"),
    ("llamacpp", "healthy", slots("--parallel", is_fault=False), "closed"),
    ("ollama", "slots", slots("OLLAMA_NUM_PARALLEL", is_fault=True), "closed"),
    ("ollama", "healthy", slots("OLLAMA_NUM_PARALLEL", is_fault=False), "closed"),
]


def draw_cases(seed: int) -> Iterator[Case]:
    for server, name, fault, loops in _TABLE:
        for loop in loops.split():
            yield _draw_case(f"{server}-{name}-{loop}", server, fault, loop, seed)


def _draw_case(name: str, server: str, fault: Fault, loop: str, seed: int) -> Case:
    draw = random.Random(f"{seed}/{name}")
    draft = Draft(
        draw,
        step_ms=round(draw.uniform(20, 35), 1),
        token_ms=round(draw.uniform(0.04, 0.12), 3),
        clients=draw.randint(16, 24 if server == "triton" else 44),
        isl=draw.randint(64, 256),
        osl=draw.randint(32, 64),
        settings=dict(_SGLANG_POOL) if server == "sglang" else {},
    )
    fault(draft)
    if loop.startswith("open"):
        rate_per_s = draft.capacity_per_s * draw.uniform(1.3, 1.7)
        load = f"--rate {rate_per_s:.1f} --duration {_OPEN_LEVEL_S}"
    else:
        load = f"--concurrency 1,{draft.clients} --duration {_LEVEL_S}"
    load += f" --isl {draft.isl} --osl {draft.osl} --seed {draw.randrange(1000)}"
    speed = {"STANDIN_STEP_MS": str(draft.step_ms), "STANDIN_TOKEN_MS": str(draft.token_ms)}
    return Case(
        name=name,
        setup=Setup(server, draft.settings, draft.machine | speed),
        load=load + f" --prefix-tokens {draft.prefix_tokens}" * bool(draft.prefix_tokens),
        grpc=loop.endswith("grpc"),
        causes=draft.causes,
        cure=draft.cure,
    )
