"""Gather one file's samples into logs, a log for each start of a server."""

import msgspec

from batchscope.records.server_log import Sample, ServerKind, ServerLog, ServerSettings

_LIMITS = ("max_batch_size", "max_num_tokens", "kv_blocks", "tokens_per_block")


class Collector:
    def __init__(self, source: str, server: ServerKind, *, counts_queue: bool) -> None:
        self.logs: list[ServerLog] = []
        self.source = source
        self._server = server
        self._counts_queue = counts_queue

    def start(self, settings: ServerSettings, *, simulated: bool) -> ServerLog:
        log = ServerLog(
            source=self.source,
            server=self._server,
            settings=msgspec.structs.replace(settings),
            counts_queue=self._counts_queue,
            simulated=simulated,
        )
        self.logs.append(log)
        return log

    def add(self, sample: Sample, stated: ServerSettings, *, simulated: bool) -> None:
        """`stated` holds the limits that the sample's own line gave."""
        log = self.logs[-1] if self.logs else None
        if log is None or _is_another_start(log, sample, stated):
            log = self.start(stated, simulated=simulated)
        elif log.samples and _is_repeat(log.samples[-1], sample):
            return
        for name in _LIMITS:
            if getattr(log.settings, name) is None:
                setattr(log.settings, name, getattr(stated, name))
        log.settings.pipelined |= stated.pipelined
        log.samples.append(sample)


def _is_another_start(log: ServerLog, sample: Sample, stated: ServerSettings) -> bool:
    for name in _LIMITS:
        before, now = getattr(log.settings, name), getattr(stated, name)
        if before != now and before is not None and now is not None:
            return True
    last = log.samples[-1].iteration if log.samples else None
    return last is not None and sample.iteration is not None and sample.iteration < last


def _is_repeat(last: Sample, sample: Sample) -> bool:
    """Several ranks may log one step."""
    return sample.iteration is not None and sample.iteration == last.iteration
