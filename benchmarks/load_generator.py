"""Measure `diagnose sweep` itself against a server: its accuracy, the load that it delivers, and its cost.

Any server will do. One that answers POST /reset and GET /truth also says what really happened. Further
arguments go to each sweep, as in: --driver locust --processes 2

The docs' mock takes 50 ms to the first token and 10 ms a token, and their row of 256 clients is the middle
one of three runs. A server's count in flight includes ramp-up and drain. CPU time is the whole command's.
"""

import argparse
import json
import tempfile
import urllib.error
import urllib.request
from typing import Any

from benchmarks.cost import run_python

HEADER = [
    "Clients",
    "Tokens/s",
    "TTFT ms",
    "ITL ms",
    "Tokens",
    "In flight",
    "Effective batch",
    "Cores under load",
    "CPU s",
    "Peak MB",
    "First request, s",
    "Finding",
]


def ask(url: str, body: bytes | None = None) -> dict[str, Any]:
    try:
        with urllib.request.urlopen(url, body, timeout=10) as reply:
            return dict(json.load(reply))
    except (urllib.error.HTTPError, ValueError):
        return {}


def measure(url: str, clients: int, module: str, flags: list[str]) -> list[str]:
    ask(f"{url}/reset", b"")
    with tempfile.TemporaryDirectory() as out:
        load = ["--url", url, "--concurrency", str(clients), "--warmup", "0", "--out", out, "--json"]
        cost = run_python(["-m", module, "sweep", *load, *flags])
    truth, result = ask(f"{url}/truth"), json.loads(cost.output)
    (level,) = result["levels"]

    def beside(ours: float | None, key: str, form: str) -> str:
        figures = (ours, truth[key]) if key in truth else (ours,)
        return " / ".join("-" if figure is None else format(figure, form) for figure in figures)

    return [
        f"{clients:,}",
        f"{level['output_tokens_per_s']:,.0f}",
        beside(level["ttft_ms"]["mean"], "mean_ttft_ms", ",.1f"),
        beside(level["itl_ms"]["mean"], "mean_itl_ms", ".2f"),
        beside(level["output_tokens"], "output_tokens", ","),
        beside(level["audit"]["delivered_concurrency"], "mean_in_flight", ",.0f"),
        f"{level['effective_batch']:,.1f}",
        f"{level['audit']['workers']} x {level['audit']['cpu_cores']:.2f}",
        beside(cost.cpu_s, "cpu_s", ".1f") + (f" = {cost.cpu_s / truth['cpu_s']:.2f}" if truth else ""),
        f"{cost.peak_mb:.0f}",
        f"{(truth.get('first_request_unix') or level['start_s']) - cost.start_s:.2f}",
        f"`{result['findings'][0]['cause']}`",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, nargs="+", default=[100, 256, 1000])
    parser.add_argument("--rounds", type=int, default=10, help="requests a client")
    parser.add_argument("--aiohttp", action="store_true", help="send with aiohttp's client")
    arguments, flags = parser.parse_known_args()
    module = "benchmarks.aiohttp_transport" if arguments.aiohttp else "batchscope"
    print("Where there are two figures, the second is the server's own.\n")
    print(f"| {' | '.join(HEADER)} |\n" + "| --- " * len(HEADER) + "|")
    for clients in arguments.clients:
        row = measure(
            arguments.url.rstrip("/"),
            clients,
            module,
            ["--requests", str(clients * arguments.rounds), *flags],
        )
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
