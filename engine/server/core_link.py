"""The front end's handle on the core process."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from typing import Self

import msgspec

from batchscope.children import start_child, stop_child
from batchscope.engine.scheduling.request import Request
from batchscope.engine.scheduling.scheduler import Output
from batchscope.engine.server.messages import LENGTH, Commands, Event, Failed, Progress, Ready, Stepped, frame
from batchscope.errors import InputError, ServerError
from batchscope.records.settings import EngineSettings

Mailbox = asyncio.Queue[Output | ServerError]
_STDERR = 2


class CoreLink:
    def __init__(
        self, child: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.failure: ServerError | None = None
        self._child = child
        self._reader = reader
        self._writer = writer
        self._decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
        self._mailboxes: dict[int, Mailbox] = {}
        self._unsent: Commands | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def start(cls, settings: EngineSettings) -> AsyncIterator[Self]:
        ours, theirs = socket.socketpair()
        with theirs:
            child = await start_child(
                "batchscope.engine.server.core_process",
                str(theirs.fileno()),
                msgspec.json.encode(settings).decode(),
                pass_fds=[theirs.fileno()],
                stdout=_STDERR,  # whatever a library prints must stay out of --json
            )
        reader, writer = await asyncio.open_connection(sock=ours)
        link = cls(child, reader, writer)
        try:
            yield link
        finally:
            link._fail(ServerError("The server is shutting down."))
            writer.close()
            await stop_child(child)

    async def wait_ready(self) -> Ready:
        event = await self._receive()
        assert isinstance(event, Ready)
        return event

    async def deliver(self, observe: Callable[[Progress], None]) -> None:
        """Route each step's tokens to their requests. Raises when the core dies."""
        while True:
            event = await self._receive()
            assert isinstance(event, Progress)
            observe(event)  # first, so that a step is in the log before any client has its tokens
            if isinstance(event, Stepped):
                for output in event.step.outputs:
                    if mailbox := self._mailboxes.get(output.request_id):
                        mailbox.put_nowait(output)
                    if output.finish_reason:
                        self._mailboxes.pop(output.request_id, None)

    def submit(self, request: Request) -> Mailbox:
        if self.failure:
            raise ServerError(str(self.failure))
        mailbox = self._mailboxes[request.id] = Mailbox()
        self._commands().submit.append(request)
        return mailbox

    def abort(self, request_id: int) -> None:
        """Does nothing to a request that has finished."""
        if self._mailboxes.pop(request_id, None):
            self._commands().abort.append(request_id)

    def _commands(self) -> Commands:
        """Requests that arrive together travel together, and so start in the same step."""
        if self._unsent is None:
            self._unsent = Commands()
            asyncio.get_running_loop().call_soon(self._send)
        return self._unsent

    def _send(self) -> None:
        commands, self._unsent = self._unsent, None
        if commands and not self._writer.is_closing():
            self._writer.write(frame(commands))

    async def _receive(self) -> Event:
        try:
            (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            event = self._decoder.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await self._child.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            event = Failed(f"The engine core {how}.", bad_input=False)
        if not isinstance(event, Failed):
            return event
        self._fail(ServerError(event.message))
        raise (InputError if event.bad_input else ServerError)(event.message)

    def _fail(self, error: ServerError) -> None:
        self.failure = self.failure or error
        for mailbox in self._mailboxes.values():
            mailbox.put_nowait(self.failure)
        self._mailboxes.clear()
