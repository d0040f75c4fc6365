"""The engine core's own process, so that HTTP and text never hold up a step.

Arguments: the descriptor of a socket to the front end, and the settings as JSON.
"""

import contextlib
import gc
import socket
import sys
import traceback
from typing import NoReturn

import msgspec

from batchscope.children import exit_with_parent
from batchscope.engine.build import build_core
from batchscope.engine.clock import WallClock
from batchscope.engine.core import EngineCore
from batchscope.engine.scheduling.memory import describe_memory
from batchscope.engine.scheduling.scheduler import Scheduler
from batchscope.engine.server.messages import LENGTH, Commands, Failed, Idle, Ready, Stalled, Stepped, frame
from batchscope.errors import OUT_OF_MEMORY, InputError, is_out_of_memory
from batchscope.records.settings import EngineSettings
from batchscope.terminal import notify


class _Inbox:
    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._buffer = bytearray()
        self._decoder = msgspec.msgpack.Decoder(Commands)

    def take(self, *, wait: bool) -> list[Commands]:
        """Everything that has arrived. With `wait`, blocks until some bytes have."""
        with contextlib.suppress(BlockingIOError):
            while True:
                data = self._link.recv(1 << 16, 0 if wait else socket.MSG_DONTWAIT)
                if not data:
                    raise ConnectionResetError
                self._buffer += data
                wait = False
        commands = []
        while len(self._buffer) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            commands.append(self._decoder.decode(self._buffer[LENGTH.size : end]))
            del self._buffer[:end]
        return commands


def _serve(core: EngineCore, link: socket.socket) -> None:
    inbox, scheduler = _Inbox(link), core.scheduler
    while True:
        for commands in inbox.take(wait=not core.busy):
            for request in commands.submit:
                scheduler.add(request)
            for request_id in commands.abort:
                scheduler.abort(request_id)
        if core.busy:
            if core.stalled:
                _hang(scheduler, inbox, link)
            link.sendall(frame(Stepped(core.step())))
        if not core.busy:
            link.sendall(frame(Idle(scheduler.pool.num_free)))


def _hang(scheduler: Scheduler, inbox: _Inbox, link: socket.socket) -> NoReturn:
    """Schedule a step and never finish it. Arrivals pile up behind it, and aborts free nothing."""
    plan, active = scheduler.schedule(), scheduler.num_requests
    while True:
        gauges = Stalled(
            active_requests=active,
            scheduled_requests=len(plan.chunks),
            waiting_requests=active - len(plan.chunks),
            context_requests=len(plan.context),
            generation_requests=len(plan.generation),
            kv_blocks_free=scheduler.pool.num_free,
            kv_blocks_reserved=plan.kv_blocks_reserved,
        )
        link.sendall(frame(gauges))
        active += sum(len(commands.submit) for commands in inbox.take(wait=True))


def main(descriptor: str, settings_json: str) -> None:
    exit_with_parent()
    link = socket.socket(fileno=int(descriptor))
    link.setblocking(True)
    try:
        settings = msgspec.json.decode(settings_json, type=EngineSettings)
        core, checkpoint = build_core(settings, WallClock(), notify)
        notify(describe_memory(core.info))
        gc.collect()
        gc.freeze()  # a full collection over everything that torch imports would stall a step
        folder = str(checkpoint.folder) if checkpoint.folder else None
        link.sendall(frame(Ready(core.info, folder, checkpoint.eos_token_ids)))
        _serve(core, link)
    except (BrokenPipeError, ConnectionResetError):
        pass  # the front end has gone
    except InputError as error:
        link.sendall(frame(Failed(str(error), bad_input=True)))
    except Exception as error:
        link.sendall(frame(Failed(_describe(error), bad_input=False)))


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError) or is_out_of_memory(error):
        return OUT_OF_MEMORY
    traceback.print_exc()
    return f"The engine core failed: {error!r}"


if __name__ == "__main__":
    main(*sys.argv[1:])
