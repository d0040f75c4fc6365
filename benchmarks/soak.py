"""Soak the simulated engine with good, bad and abandoned requests; print the figures in docs/performance.md.

It fails if a block does not return, a reply is wrong, or memory grows after the first fifth.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from batchscope.engine.server.spawn import spawn_server
from batchscope.loadgen.address import Address, parse_url
from batchscope.records.choices import Device, Policy
from batchscope.records.settings import EngineSettings
from batchscope.runtime import now_s, run_network_loop
from benchmarks.commands import print_table

# The pool is small, so that requests also wait, are evicted and are abandoned in those states.
SETTINGS = EngineSettings(device=Device.SIM, max_kv_tokens=8192, policy=Policy.MAX_UTILIZATION)
_CLIENTS = 256
_STAGES = 5
_FLAT_MB = 5
_BAD_BODIES = (
    b"",
    b'{"prompt": "a"',
    b'{"prompt": []}',
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "max_tokens": 99999999}',
    b'{"prompt": "\xff"}',
    b'{"prompt": "a", "tools": ' + b"[" * 500 + b"]" * 500 + b"}",
)


def _post(path: str, body: bytes, size: int | None = None) -> bytes:
    head = (
        f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {size or len(body)}\r\n\r\n"
    )
    return head.encode() + body


def _good(rng: random.Random) -> tuple[bytes, bytes]:
    """A request, and its reply's last word: the simulator counts up from the prompt's last token."""
    last, count, stream = rng.randrange(1000), rng.randint(1, 12), rng.random() < 0.7
    text = f"shared{rng.randrange(3)} " * rng.randrange(80) + f"t{last}"
    path, body = rng.choice(
        [
            ("/v1/completions", {"prompt": text}),
            ("/v2/models/ensemble/generate" + "_stream" * stream, {"text_input": text}),
        ]
    )
    data = json.dumps(body | {"max_tokens": count, "stream": stream}).encode()
    return _post(path, data), b' t%d"' % (last + count)


async def _one(port: int, rng: random.Random) -> str:
    kind = rng.choices(["good", "left", "bad", "half sent", "too large", "not HTTP"], [55, 25, 12, 4, 2, 2])[
        0
    ]
    request, wanted = _good(rng)
    if kind == "bad":
        request, wanted = _post("/v1/completions", rng.choice(_BAD_BODIES)), b" 400 Bad Request"
    elif kind == "too large":
        request, wanted = _post("/v1/completions", b"{", size=1 << 30), b" 413 "
    elif kind == "not HTTP":
        request, wanted = b"\0" + rng.randbytes(40) + b"\r\n\r\n", b" 400 Bad Request"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(request[: rng.randrange(len(request))] if kind == "half sent" else request)
        if kind in ("left", "half sent"):
            await asyncio.sleep(rng.expovariate(1 / 0.1) * (rng.random() < 0.8))
            return kind
        async with asyncio.timeout(120):
            reply = await (reader.readline() if kind == "too large" else reader.read())
        return kind if wanted in reply else f"wrong reply to: {kind}"
    finally:
        rng.choice([writer.close, writer.transport.abort])()


async def abuse(url: str, requests: int, seed: int) -> Counter[str]:
    """How many requests of each kind went as they should, or did not."""
    outcomes: Counter[str] = Counter()
    numbers, port = iter(range(requests)), urlsplit(url).port or 0

    async def client() -> None:
        for number in numbers:
            outcome = await _one(port, random.Random(f"{seed} {number}"))
            outcomes[outcome] += 1

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    await asyncio.sleep(0.5)  # for the last aborts to reach the core
    return outcomes


def held(url: str) -> dict[str, float]:
    """The gauges that must be 0 on an idle engine, and are not."""
    text = Address(parse_url(url)).get("/metrics")[1].decode()
    gauges = re.findall(r"(?m)^batchscope_(kv_blocks_used|kv_blocks_reserved|\w+_requests)\{.*\} (\S+)", text)
    assert gauges
    return {name: float(value) for name, value in gauges if float(value)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    each = parser.parse_args().requests // _STAGES
    outcomes: Counter[str] = Counter()
    rows, sizes_mb, leaks, start_s = [], [], [], now_s()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        url = stack.enter_context(spawn_server(SETTINGS, Path(folder, "steps.jsonl"))).url
        front, core = psutil.Process().children(recursive=True)
        for stage in range(1, _STAGES + 1):
            outcomes += run_network_loop(abuse(url, each, stage))
            leaks.append(held(url))
            sizes_mb.append([process.memory_info().rss / 1e6 for process in (front, core)])
            cells = [
                *(f"{size:.1f}" for size in sizes_mb[-1]),
                str(front.num_fds()),
                str(leaks[-1] or "none"),
            ]
            rows.append([f"{stage * each:,}", *cells])
    print_table(["Requests", "Front end, MB", "Core, MB", "Open files", "Blocks or requests held"], rows)
    print(f"{dict(outcomes)} in {now_s() - start_s:.0f} s")
    grew = sum(sizes_mb[-1]) - sum(sizes_mb[0]) > _FLAT_MB
    sys.exit(grew or any(leaks) or any(kind.startswith("wrong") for kind in outcomes))


if __name__ == "__main__":
    main()
