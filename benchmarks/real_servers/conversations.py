"""Conversations on vLLM: healthy, with no cache, with a small pool, sent round-robin, or over the cliff.

The chats are made up. The agents are a recorded trace, which is not in the repository.
Chats have 20 to 32 clients for 24 s. Agents have 16 to 20 for 70 s, with 125,000 tokens in a mean turn and
pauses cut to about 4 s. A sweep must name the right reason for the misses too.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from batchscope.records.finding import Change
from benchmarks.real_servers.recording import HEALTHY, Case
from tests.servers.recipes import Setup

KINDS = ("healthy", "no-cache", "small-pool", "round-robin", "cliff")
AGENTS = "../shared/samples/conversations/coding-agents.csv"
_BLOCK_TOKENS = 64  # of vLLM's stand-in
_AGENT_TOKENS, _LONGEST_AGENT_TOKENS = 90_000, 760_000
_LADDER = (0.4, 0.65, 0.85, 1.05, 1.3, 1.7)  # of the conversations that a pool of their mean size holds


@dataclass(frozen=True)
class Traffic:
    setup: Setup
    load: str
    clients: int
    tokens: int  # of the mean conversation
    longest_tokens: int
    light: tuple[int, ...] = ()  # a fault's first level, where steps grow with the histories


def _chats(draw: random.Random) -> Traffic:
    turns, isl, osl = draw.randint(6, 10), draw.randint(350, 550), draw.randint(24, 48)
    think = draw.choice(("exponential:1", "0.5-1.5", "lognormal:1,1"))
    load = f"--turns {turns // 2}-{turns} --isl {isl // 2}-{3 * isl // 2} --osl {osl} --think-time {think}"
    load += f" --prefix-tokens {draw.choice((0, 100, 300))} --duration 24"
    load += f" --protocol openai-{draw.choice(('chat', 'completions'))}"
    machine = {
        "STANDIN_STEP_MS": f"{draw.uniform(18, 28):.1f}",
        "STANDIN_TOKEN_MS": f"{draw.uniform(0.1, 0.2):.3f}",
    }
    return Traffic(
        Setup("vllm", {}, machine), load, draw.randint(20, 32), (isl + osl) * turns * 7 // 16, 8192
    )


def _agents(draw: random.Random) -> Traffic:
    """Their own pauses reach hours."""
    settings = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "--max-model-len": str(_LONGEST_AGENT_TOKENS)}
    machine = {
        "STANDIN_STEP_MS": f"{draw.uniform(6, 9):.1f}",
        "STANDIN_TOKEN_MS": f"{draw.uniform(0.012, 0.02):.4f}",
        "STANDIN_CARD_GIB": "1000",
    }
    load = f"--dataset {AGENTS} --think-time lognormal:4,3 --duration 70"
    setup = Setup("vllm", settings, machine)
    return Traffic(setup, load, draw.randint(16, 20), _AGENT_TOKENS, _LONGEST_AGENT_TOKENS, light=(1,))


def draw_conversations(seed: int) -> Iterator[Case]:
    for name, traffic in (("chats", _chats), ("agents", _agents)):
        for kind in KINDS:
            draw = random.Random(f"{seed}/turns-{name}-{kind}")
            yield _draw(f"turns-{name}-{kind}", kind, traffic(draw), draw)


def _draw(name: str, kind: str, traffic: Traffic, draw: random.Random) -> Case:
    setup, clients = traffic.setup, traffic.clients
    levels = [clients] if kind == "healthy" else [*traffic.light, clients]
    load = f"{traffic.load} --seed {draw.randrange(1000)}"
    replicas: tuple[Setup, ...] = ()
    if kind in ("healthy", "cliff") or draw.random() < 0.5:  # else only its metrics count the hits
        setup = setup.changed(Change(set={"--enable-prompt-tokens-details": None}))

    def holding(conversations: float) -> Setup:
        tokens = max(traffic.longest_tokens + 2 * _BLOCK_TOKENS, round(conversations * traffic.tokens))
        return setup.changed(Change(set={"--num-gpu-blocks-override": str(tokens // _BLOCK_TOKENS)}))

    reason, cure = "eviction", Change(remove=["--num-gpu-blocks-override"])
    if kind == "no-cache":
        setup = setup.changed(Change(set={"--no-enable-prefix-caching": None}))
        reason, cure = "cache_off", Change(remove=["--no-enable-prefix-caching"])
    elif kind == "small-pool":
        setup = holding(clients * draw.uniform(0.45, 0.7))
    elif kind == "cliff":
        setup, levels = holding(clients), [round(share * clients) for share in _LADDER]
    elif kind == "round-robin":  # each pool holds its share of the conversations, and not all
        replicas = (holding(clients * draw.uniform(0.85, 1.1)),) * 2
        setup, load = Setup("router", {"--policy": "round_robin"}), f"{load} --model smol"
        reason, cure = "routing", Change(set={"--policy": "cache_aware"})
    is_healthy = kind == "healthy"
    return Case(
        name=name,
        setup=setup,
        load=f"--concurrency {','.join(map(str, levels))} {load}",
        causes=HEALTHY if is_healthy else ("prefix_cache_missed",),
        cure=None if is_healthy or kind == "cliff" else cure,
        replicas=replicas,
        reason=None if is_healthy else reason,
        crosses_cliff=kind == "cliff",
    )
