"""Fleets behind SGLang's router: healthy, with one replica capped or slow, or routed unevenly.

A closed loop has 16 s at one client and 16 s at 27 to 42. Requests take about half of that to pile up on a
capped or slow replica. Prometheus scrapes every 2 s, and its saved reply is what is scored.
"""

import random
from collections.abc import Iterator

from batchscope.records.finding import Change
from benchmarks.real_servers.recording import HEALTHY, Case
from tests.servers.recipes import Setup

KINDS = ("healthy", "capped", "slow", "skewed")
_REPLICAS = 3
_LEVEL_S = 16
_BATCH_LIMITS = {"vllm": "--max-num-seqs", "sglang": "--max-running-requests"}
_USUAL: dict[str, dict[str, str | None]] = {"vllm": {}, "sglang": {"--max-total-tokens": "50000"}}


def draw_fleets(seed: int) -> Iterator[Case]:
    for server in _BATCH_LIMITS:
        for kind in KINDS:
            yield _draw(server, kind, random.Random(f"{seed}/fleet-{server}-{kind}"))


def _draw(server: str, kind: str, draw: random.Random) -> Case:
    step_ms, clients, isl = round(draw.uniform(25, 35), 1), draw.randint(27, 42), draw.randint(128, 256)
    machine = {"STANDIN_STEP_MS": str(step_ms), "STANDIN_TOKEN_MS": f"{draw.uniform(0.04, 0.12):.3f}"}
    usual, limit, odd = (
        Setup(server, _USUAL[server], machine),
        _BATCH_LIMITS[server],
        draw.randrange(_REPLICAS),
    )
    load = f"--concurrency 1,{clients} --duration {_LEVEL_S} --isl {isl} --osl {draw.randint(48, 80)}"
    load += f" --seed {draw.randrange(1000)}" + " --model smol" * (
        server == "vllm"
    )  # the router cannot name it
    policy = draw.choice(("round_robin", "random")) if kind == "healthy" else "round_robin"
    replicas, causes, cure, at_fault = [usual] * _REPLICAS, ("replica_imbalance",), None, None
    if kind == "capped":
        replicas[odd] = usual.changed(Change(set={limit: str(draw.randint(3, 5))}))
        causes, cure, at_fault = ("batch_size_cap",), Change(remove=[limit]), odd
    elif kind == "slow":
        replicas[odd] = usual.changed(
            Change(set={"STANDIN_STEP_MS": f"{step_ms * draw.uniform(2.5, 5):.1f}"})
        )
        cure, at_fault = Change(remove=["STANDIN_STEP_MS"]), odd
    elif kind == "skewed":  # prompts that begin alike go to one worker, which has room for only some of them
        replicas = [
            usual.changed(Change(set={limit: str(round(clients * draw.uniform(0.5, 0.7)))}))
        ] * _REPLICAS
        policy, cure = "cache_aware", Change(set={"--policy": "round_robin"})
        load += f" --prefix-tokens {round(0.8 * isl)}"
    return Case(
        name=f"fleet-{server}-{kind}",
        setup=Setup("router", {"--policy": policy}),
        load=load,
        causes=HEALTHY[:1] if kind == "healthy" else causes,
        cure=cure,
        replicas=tuple(replicas),
        at_fault=at_fault,
    )
