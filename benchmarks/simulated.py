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
    """One line in 10 s, with the interval's mean rates and the gauges at its end."""
    start_s, lines = steps[0].start_s, []
    intervals = itertools.groupby(steps, lambda step: int((step.start_s - start_s) // _VLLM_INTERVAL_S))
    for number, same in intervals:
        interval, end_s = list(same), start_s + (number + 1) * _VLLM_INTERVAL_S
        last = interval[-1]
        if last is steps[-1]:
            break
        is_busy = last.start_s + 1.5 * last.step_ms / 1e3 >= end_s
        evictions = sum(each.paused_requests for each in interval)
        prompts = sum(each.context_tokens for each in interval)
        output = sum(each.generation_requests for each in interval)
        usage = last.kv_blocks_used / (last.kv_blocks_used + last.kv_blocks_free)
        lines.append(
            f"INFO {datetime.fromtimestamp(end_s, UTC):%m-%d %H:%M:%S} [loggers.py:1] Engine 000: "
            f"Avg prompt throughput: {prompts / _VLLM_INTERVAL_S:.1f} tokens/s, "
            f"Avg generation throughput: {output / _VLLM_INTERVAL_S:.1f} tokens/s, "
            f"Running: {last.scheduled_requests * is_busy} reqs, Waiting: "
            f"{last.waiting_requests * is_busy} reqs, "
            + (f"Preemptions: {evictions}, " if evictions else "")
            + f"GPU KV cache usage: {usage * is_busy:.1%}"
        )
    return lines
