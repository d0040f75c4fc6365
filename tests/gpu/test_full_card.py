"""A card that really runs out of memory: before the engine starts, beside it, and in a step."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.processes import diagnose, serve

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]  # the first run compiles kernels

ENGINE = ("--device", "cuda", "--model", "llama-3.1-8b", "--max-batch-size", 16)
COMPLETIONS = "/v1/completions"


@contextlib.contextmanager
def neighbour():
    """Hold all that is free on the card, to within a few MiB."""
    held = []
    for power in range(36, 20, -1):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(1 << power, dtype=torch.uint8, device="cuda"))
    try:
        yield
    finally:
        held.clear()
        torch.cuda.empty_cache()


@pytest.mark.parametrize("command", [("serve", "--port", 0), ("bench",)])
def test_a_card_that_is_full_at_the_start_is_named(command):
    with neighbour():
        done = diagnose(*command, *ENGINE)
    assert (done.returncode, "ran out of memory" in done.stderr) == (3, True), done.stderr
    assert "Traceback" not in done.stderr


def test_a_running_engine_needs_no_more_memory_than_it_started_with():
    bodies = [
        {"prompt": list(range(length, 2 * length)), "max_tokens": 20, "ignore_eos": True, **sampling}
        for length in (1, 40, 700, 20_000)
        for sampling in ({"temperature": 0}, {"temperature": 1}, {"top_p": 0.5}, {"top_k": 5})
    ]
    with serve(*ENGINE) as server, neighbour(), ThreadPoolExecutor(len(bodies)) as clients:
        replies = list(clients.map(lambda body: server.call(COMPLETIONS, body), bodies))
    assert [status for status, _ in replies] == [200] * len(bodies), replies


def test_running_out_in_a_step_fails_open_requests(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import torch\n"
        "from batchscope.engine.executors.cuda import CudaExecutor as Executor\n"
        "launch = Executor.launch\n"
        "def greedy(self, plan):\n"
        "    if [chunk.end for chunk in plan.generation] == [77]:\n"
        "        torch.empty(1 << 40, device='cuda')\n"
        "    return launch(self, plan)\n"
        "Executor.launch = greedy\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serve(*ENGINE) as server:
        status, body = server.call(COMPLETIONS, {"prompt": [1] * 70, "max_tokens": 50, "ignore_eos": True})
        assert (status, "ran out of memory" in body["error"]["message"]) == (503, True)
        assert (server.process.wait(30), "Traceback" in server.process.stderr.read()) == (3, False)
