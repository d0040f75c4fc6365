"""Closed-loop load on the simulated engine, on a virtual clock."""

import itertools

import msgspec

from batchscope.analysis.diagnosis import diagnose
from batchscope.analysis.readers.log_file import parse_log
from batchscope.engine.build import build_core
from batchscope.engine.iteration_log import triton_line
from batchscope.engine.request import Request
from batchscope.records.choices import Device
from batchscope.records.iteration import IterationLogHeader
from batchscope.records.settings import EngineSettings


class VirtualClock:
    time_s = 1_700_000_000.0

    def now_s(self):
        return self.time_s

    def sleep_until(self, deadline_s):
        self.time_s = max(self.time_s, deadline_s)


class Simulation:
    """One request alone, then `clients` for `rounds` requests each. `lengths` gives (prompt, output)."""

    def __init__(self, clients, lengths, *, rounds=3, unused_max_tokens=0, **settings):
        clock = VirtualClock()
        core, _ = build_core(EngineSettings(device=Device.SIM, **settings), clock, lambda _: None)
        self.info, self.iterations, ids = core.info, [], itertools.count()
        for level, total in ((1, 1), (clients, clients * rounds)):
            start_s, tokens = clock.time_s, 0
            self.loaded = []
            while total or core.scheduler.num_requests:
                while total and core.scheduler.num_requests < level:
                    prompt, output = lengths() if callable(lengths) else lengths
                    # The simulator counts up from the prompt's last token, so token `output` ends the reply.
                    request = Request(
                        next(ids), [0] * prompt, output + unused_max_tokens, stop_token_ids={output}
                    )
                    core.scheduler.add(request)
                    total -= 1
                step = core.step()
                tokens += len(step.outputs)
                self.iterations.append(step.iteration)
                if step.iteration.active_requests == level:
                    self.loaded.append(step.iteration)
        self.tokens_per_s = tokens / (clock.time_s - start_s)

    def lines(self, log_format):
        if log_format == "triton":
            return [triton_line(iteration) for iteration in self.iterations]
        header = IterationLogHeader(batchscope_iteration_log=1, engine=self.info)
        return [msgspec.json.encode(record).decode() for record in (header, *self.iterations)]

    def findings(self, log_format="jsonl"):
        return diagnose(parse_log(self.lines(log_format), "log").logs, [])
