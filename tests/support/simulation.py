"""Closed-loop load on the simulated engine, and what the rules make of its log."""

from pathlib import Path

from batchscope.engine.iteration_log import triton_line
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from benchmarks.closed_loop import ClosedLoop, own_lines
from tests.support.reading import findings_of

PLAIN = str(Path(__file__).parents[1] / "data" / "plain-h100.yaml")  # no host time, and no graphs


class Simulation:
    """One request alone, then `clients` for `rounds` requests each. `lengths` gives (prompt, output)."""

    def __init__(self, clients, lengths, *, rounds=3, unused_max_tokens=0, **settings):
        draw = lengths if callable(lengths) else lambda: lengths
        loop = ClosedLoop(EngineSettings(device=Device.SIM, **settings), draw, unused_max_tokens)
        self.info, self.iterations = loop.core.info, [step.iteration for step in loop.steps(1, 1)]
        start_s, steps = loop.clock.time_s, list(loop.steps(clients, clients * rounds))
        self.tokens_per_s = sum(len(step.outputs) for step in steps) / (loop.clock.time_s - start_s)
        self.iterations += [step.iteration for step in steps]
        self.loaded = [step.iteration for step in steps if step.iteration.active_requests == clients]

    def lines(self, log_format):
        if log_format == "triton":
            return [triton_line(iteration) for iteration in self.iterations]
        return own_lines(self.info, self.iterations)

    def findings(self, log_format="jsonl"):
        return findings_of(*self.lines(log_format))
