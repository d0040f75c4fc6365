"""What long conversations cost the load generator: python -m benchmarks.conversation_cost

256 conversations, each with a history of its own, go to a mock's chat route. A turn's CPU time is the
difference between a short level and a long one.
"""

import asyncio
import json
import tempfile
from pathlib import Path

from aiohttp import web

from benchmarks.commands import print_table
from benchmarks.cost import Cost, run_python
from tests.support.servers import serving

_CLIENTS, _TURNS, _NEW_TOKENS = 256, 16, 100
_HISTORY_TOKENS = (25_000, 50_000, 100_000)
_ROUNDS = (2, 8)
_REPLY = b'data: {"choices":[{"delta":{"content":" a"},"finish_reason":"length"}]}\n\n'


async def models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "m"}]})


async def chat(request: web.Request) -> web.Response:
    while await request.content.readany():
        pass
    await asyncio.sleep(0.5)
    return web.Response(body=_REPLY)


def sweep(url: str, history_tokens: int, rounds: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        turns = [{"input_length": _NEW_TOKENS, "output_length": 1}] * _TURNS
        first = {"input_length": history_tokens, "output_length": 1}
        (dataset := Path(folder, "turns.jsonl")).write_text(json.dumps({"turns": [first, *turns]}))
        load = f"--concurrency {_CLIENTS} --requests {rounds * _CLIENTS} --dataset {dataset}"
        return run_python(
            ["-m", "batchscope", "sweep", "--url", url, *load.split(), "--out", f"{folder}/run"]
        )


def row(url: str, history_tokens: int) -> list[str]:
    short, long = (sweep(url, history_tokens, rounds) for rounds in _ROUNDS)
    turn_ms = 1e3 * (long.cpu_s - short.cpu_s) / (_CLIENTS * (_ROUNDS[1] - _ROUNDS[0]))
    return [f"{history_tokens:,}", f"{turn_ms:.2f}", f"{long.peak_mb:,.0f}"]


def main() -> None:
    with serving(web.get("/v1/models", models), web.post("/v1/chat/completions", chat)) as url:
        rows = (row(f"{url}/v1/chat/completions", tokens) for tokens in _HISTORY_TOKENS)
        print_table(["Tokens of history", "CPU ms a turn", "Peak MB"], rows)


if __name__ == "__main__":
    main()
