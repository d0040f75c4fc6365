"""Closed-loop load on the simulated engine, and what the diagnosis makes of its log."""

from itertools import islice
from pathlib import Path

from batchscope.engine.iteration_log import triton_line
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from batchscope.workflows.in_process import InProcessLoad
from benchmarks.simulated import drawn_requests, own_lines, simulated_core
from tests.support.reading import findings_of

PLAIN = str(Path(__file__).parents[1] / "data" / "plain-h100.yaml")  # no host time, and no graphs


class Simulation:
    """One request alone, then `clients` for `rounds` requests each. `lengths` gives (prompt, output)."""

    def __init__(self, clients, lengths, *, rounds=3, unused_max_tokens=0, **settings):
        draw = lengths if callable(lengths) else lambda: lengths
        core = simulated_core(EngineSettings(device=Device.SIM, **settings))
        requests = drawn_requests(draw, unused_max_tokens)
        self.info, self.iterations = core.info, list(InProcessLoad(core, islice(requests, 1), 1).steps())
        start_s, load = core.clock.now_s(), InProcessLoad(core, islice(requests, clients * rounds), clients)
        steps = list(load.steps())
        self.tokens_per_s = sum(len(sent.times_s) for sent in load.sent) / (core.clock.now_s() - start_s)
        self.iterations += steps
        self.loaded = [step for step in steps if step.active_requests == clients]

    def lines(self, log_format):
        if log_format == "triton":
            return [triton_line(iteration) for iteration in self.iterations]
        return own_lines(self.info, self.iterations)

    def findings(self, log_format="jsonl"):
        return findings_of(*self.lines(log_format))
