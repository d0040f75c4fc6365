"""One of the default driver's child processes: it runs its part of each plan, and passes on the records."""

import contextlib
import mmap
import sys
from multiprocessing.connection import Connection
from typing import Any, cast

from batchscope.children import exit_with_parent
from batchscope.errors import BatchscopeError
from batchscope.loadgen.drivers.asyncio_driver import run_level
from batchscope.loadgen.drivers.requester import Requester
from batchscope.records.load import RequestRecord
from batchscope.runtime import adopt_epoch, now_s

_FLUSH_S = 0.05


class _Child:
    def __init__(self, link: Connection) -> None:
        self._link, self._flushed_s = link, 0.0
        self._records: list[RequestRecord] = []

    def serve(self, heard_file: int) -> None:
        epoch_s, arguments = self._link.recv()
        adopt_epoch(epoch_s)
        requester = Requester(*arguments)
        requester.deadlines.heard_by_any_s = cast(Any, memoryview(mmap.mmap(heard_file, 0)).cast("d"))
        while True:
            audit = run_level(requester, self._link.recv(), self._keep, self._agree_on_start_s)
            self._flush()
            self._link.send(audit)

    def _agree_on_start_s(self) -> float:
        self._link.send(None)
        return float(self._link.recv())

    def _keep(self, record: RequestRecord) -> None:
        self._records.append(record)
        if now_s() - self._flushed_s > _FLUSH_S:
            self._flush()

    def _flush(self) -> None:
        self._link.send(self._records)
        self._records, self._flushed_s = [], now_s()


if __name__ == "__main__":
    exit_with_parent()
    with contextlib.suppress(EOFError, ConnectionError), Connection(int(sys.argv[1])) as parent:
        try:
            _Child(parent).serve(int(sys.argv[2]))
        except BatchscopeError as error:
            parent.send(error)
