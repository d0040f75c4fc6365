"""Time `diagnose analyze` on a long log of each kind. The target is 15 CPU seconds for 200 MB.

Each log is of a server that runs 16 of 48 requests. It holds only lines that give samples, which is the worst
case. The scrapes are a real server's, repeated. Each figure is of a whole process, start-up included.
From a pipe or an archive, whose length is not known, more lines would be parsed.
"""

import argparse
import itertools
import json
import random
import tempfile
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

from benchmarks.cost import run_python
from benchmarks.real_servers.recording import RECORDINGS, Store

_RUNNING, _WAITING = 16, 32
_START = datetime(2026, 1, 5)


def _ticks(seconds: float) -> Iterator[tuple[int, datetime]]:
    return ((number, _START + timedelta(seconds=number * seconds)) for number in itertools.count())


def _vllm(rng: random.Random) -> Iterator[str]:
    for _, at in _ticks(10):
        yield (
            f"(APIServer pid=1) INFO {at:%m-%d %H:%M:%S} [loggers.py:347] Engine 000: Avg prompt throughput: "
            f"{rng.uniform(900, 1100):.1f} tokens/s, Avg generation throughput: {rng.uniform(900, 1100):.1f} "
            f"tokens/s, Running: {_RUNNING} reqs, Waiting: {_WAITING} reqs, GPU KV cache usage: "
            f"{rng.uniform(4, 6):.1f}%, Prefix cache hit rate: 0.0%\n"
        )


def _sglang(rng: random.Random) -> Iterator[str]:
    for _, at in _ticks(0.6):
        yield (
            f"[{at:%Y-%m-%d %H:%M:%S}] Decode batch, #running-req: {_RUNNING}, #token: "
            f"{rng.randint(4000, 6000)}, token usage: 0.05, cuda graph: True, gen throughput (token/s): "
            f"{rng.uniform(900, 1100):.2f}, #queue-req: {_WAITING}\n"
        )


def _trtllm(rng: random.Random) -> Iterator[str]:
    for number, at in _ticks(0.02):
        yield (
            f"[{at:%m/%d/%Y-%H:%M:%S}] [TRT-LLM] [I] iter = {number}, global_rank = 0, rank = 0, "
            f"num_active = {_RUNNING + _WAITING}, kv_cache_util = 0.050, "
            f"elapsed_time = {rng.uniform(0.019, 0.021)}s, num_scheduled_requests: {_RUNNING}, "
            f"states = {{'num_ctx_requests': 0, 'num_ctx_tokens': 0, 'num_generation_tokens': {_RUNNING}}}\n"
        )


def _triton(rng: random.Random) -> Iterator[str]:
    for number, at in _ticks(0.02):
        counts = {"Active Request Count": _RUNNING + _WAITING, "Iteration Counter": number}
        counts |= {"Max Request Count": _RUNNING, "Scheduled Requests": _RUNNING, "Context Requests": 0}
        counts |= {"Max KV cache blocks": 4000, "Used KV cache blocks": rng.randint(150, 250)}
        message = json.dumps(counts | {"Timestamp": f"{at:%m-%d-%Y %H:%M:%S}"}, separators=(",", ":"))
        yield f"I{at:%m%d %H:%M:%S.%f} 1 model_instance_state.cc:969] {json.dumps(message)}\n"


def _builtin(rng: random.Random) -> Iterator[str]:
    for number in itertools.count():
        used = rng.randint(150, 250)
        step = {"iteration": number, "start_s": number / 50, "step_ms": 20, "max_batch_size": _RUNNING}
        step |= {"active_requests": _RUNNING + _WAITING, "scheduled_requests": _RUNNING}
        step |= {"waiting_requests": _WAITING, "kv_blocks_used": used, "kv_blocks_free": 4000 - used}
        yield json.dumps(step, separators=(",", ":")) + "\n"


def _tgi(rng: random.Random) -> Iterator[str]:
    yield "text-generation-launcher --model-id model --max-batch-size 16\n"
    for _, at in _ticks(0.25):
        yield (
            f'{at:%Y-%m-%dT%H:%M:%S.%f}Z  INFO generate{{validation_time="{rng.uniform(1, 2):.3f}ms" '
            f'queue_time="{_WAITING / 4}s" inference_time="{_RUNNING / 4}s"}}: Success\n'
        )


def _llamacpp(rng: random.Random) -> Iterator[str]:
    def task(request: int) -> int:
        return 1 + 13 * request  # each step takes a number too

    for number, at in _ticks(0.25):
        head, slot = f"{at:%Y-%m-%dT%H:%M:%S.%f}Z slot", f"id {number % _RUNNING:2} | task"
        if number >= _RUNNING:
            ended = f"{slot} {task(number - _RUNNING)} |"
            yield f"{head} print_timing: {ended}\n"
            yield f"prompt eval time = {rng.uniform(40, 60):.2f} ms / 200 tokens\n"
            yield f"       eval time = {rng.uniform(3900, 4100):.2f} ms / 600 tokens\n"
            yield f"{head}      release: {ended} stop processing: n_tokens = 800, truncated = 0\n"
        yield f"{head} launch_slot_: {slot} {task(number)} | processing task\n"


def _ollama(rng: random.Random) -> Iterator[str]:
    yield f"OLLAMA_NUM_PARALLEL={_RUNNING} ollama serve\n"
    yield f'msg="server config" env="map[OLLAMA_NUM_PARALLEL:{_RUNNING} OLLAMA_ORIGINS:[]]"\n'
    for _, at in _ticks(0.25):
        took_s = (_RUNNING + _WAITING) / 4 + rng.uniform(-0.1, 0.1)
        yield f'[GIN] {at:%Y/%m/%d - %H:%M:%S} | 200 | {took_s:.9f}s |  127.0.0.1 | POST     "/api/chat"\n'


def _nvidia_smi(rng: random.Random) -> Iterator[str]:
    yield "timestamp, index, utilization.gpu [%], clocks.current.sm [MHz], clocks.max.sm [MHz]\n"
    for number, at in _ticks(0.125):
        yield f"{at:%Y/%m/%d %H:%M:%S}.000, {number % 8}, 100 %, {rng.randint(600, 700)} MHz, 1980 MHz\n"


def _scrapes_of(recording: str) -> Callable[[random.Random], Iterator[str]]:
    def scrapes(_: random.Random) -> Iterator[str]:
        with Store(RECORDINGS / "cpu").evidence(recording) as files:
            return itertools.repeat(files["scrapes"][0].read_text())

    return scrapes


LOGS = {
    "vLLM": _vllm,
    "SGLang": _sglang,
    "trtllm-serve": _trtllm,
    "Triton": _triton,
    "built-in": _builtin,
    "TGI": _tgi,
    "llama.cpp": _llamacpp,
    "Ollama": _ollama,
    "nvidia-smi": _nvidia_smi,
    "vLLM's scrapes": _scrapes_of("vllm-seqs-closed"),
    "SGLang's scrapes": _scrapes_of("sglang-running-closed"),
    "llama.cpp's scrapes": _scrapes_of("llamacpp-slots-closed"),
}


def write_log(path: Path, kind: str, size_bytes: float) -> None:
    with path.open("w") as file:
        written = 0
        for text in LOGS[kind](random.Random(0)):
            if (written := written + file.write(text)) >= size_bytes:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--kinds", nargs="+", choices=LOGS, default=list(LOGS))
    arguments = parser.parse_args()
    print("| Log | Lines | CPU s | Peak MB | First finding |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "server.log"
        for kind in arguments.kinds:
            write_log(path, kind, arguments.megabytes * 1e6)
            cost = run_python(["-m", "batchscope", "analyze", "--json", str(path)])
            result = json.loads(cost.output)
            (read,), cause = result["inputs"], result["findings"][0]["cause"]
            lines = read["lines_read"] + read["lines_skipped"]
            print(f"| {kind} | {lines:,} | {cost.cpu_s:.1f} | {cost.peak_mb:.0f} | `{cause}` |", flush=True)


if __name__ == "__main__":
    main()
