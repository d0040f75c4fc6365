"""The simulated engine on a virtual clock, requests for it, and its steps as log lines."""

import itertools
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import msgspec

from batchscope.engine.build import build_core
from batchscope.engine.clock import VirtualClock
from batchscope.engine.core import EngineCore
from batchscope.engine.scheduling.request import Request
from batchscope.records.iteration import ITERATION_LOG_VERSION, EngineInfo, Iteration, IterationLogHeader
from batchscope.records.settings import EngineSettings

Lengths = Callable[[], tuple[int, int]]  # of a prompt and of its reply
_VLLM_INTERVAL_S = 10


def simulated_core(settings: EngineSettings) -> EngineCore:
    return build_core(settings, VirtualClock(), lambda _: None)[0]


def drawn_requests(lengths: Lengths, unused_max_tokens: int = 0) -> Iterator[Request]:
    for number in itertools.count():
        prompt, output = lengths()
        tokens = [number] * (prompt - 1) + [0]  # no two begin alike
        # The simulator counts up from the prompt's last token, so token `output` ends the reply.
        yield Request(number, tokens, output + unused_max_tokens, stop_token_ids=frozenset({output}))


def own_lines(info: EngineInfo, steps: list[Iteration], hidden: tuple[str, ...] = ()) -> list[str]:
    header = IterationLogHeader(batchscope_iteration_log=ITERATION_LOG_VERSION, engine=info)
    shown = (
        {key: value for key, value in msgspec.structs.asdict(step).items() if key not in hidden}
        for step in steps
    )
    return [msgspec.json.encode(record).decode() for record in (header, *shown)]


def vllm_lines(steps: list[Iteration]) -> list[str]:
    """One line in 10 s, with the interval's mean rates and the last step's gauges."""
    lines, since_s, interval = [], steps[0].start_s, []
    for step in steps:
        interval.append(step)
        end_s = step.start_s + step.step_ms / 1e3
        if (seconds := end_s - since_s) < _VLLM_INTERVAL_S:
            continue
        evictions = sum(each.paused_requests for each in interval)
        prompts = sum(each.context_tokens for each in interval)
        output = sum(each.generation_requests for each in interval)
        lines.append(
            f"INFO {datetime.fromtimestamp(end_s, UTC):%m-%d %H:%M:%S} [loggers.py:1] Engine 000: "
            f"Avg prompt throughput: {prompts / seconds:.1f} tokens/s, "
            f"Avg generation throughput: {output / seconds:.1f} tokens/s, "
            f"Running: {step.scheduled_requests} reqs, Waiting: {step.waiting_requests} reqs, "
            + (f"Preemptions: {evictions}, " if evictions else "")
            + f"GPU KV cache usage: {step.kv_blocks_used / (step.kv_blocks_used + step.kv_blocks_free):.1%}"
        )
        since_s, interval = end_s, []
    return lines
