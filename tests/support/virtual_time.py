"""One virtual clock for a test and all the threads that it starts.

The threads take turns, and each runs until it waits. When none can go on, the clock jumps to the nearest
deadline. So work takes no time and waiting takes no real time, whatever else the machine does. Sockets are
real: Linux has delivered what is sent over loopback by the time that `send` returns.

Only these waits pass the turn on: sleeps, asyncio's loops, plain sockets, `Event.wait` and `Thread.join`.
Other processes, gRPC and blocking TLS need the wall clock.
"""

import asyncio
import contextlib
import functools
import math
import select
import selectors
import socket
import threading
import time

import pytest
import uvloop

from batchscope.runtime import now_s

_TURN_S = 1e-5  # so that nothing is instant, and a loop that polls the clock ends


class _Ended(BaseException):
    """Raised in a thread that still waits when the clock is taken away."""


class _Player:
    def __init__(self):
        self.deadline_s, self.is_ready, self.must_end = 0.0, bool, False
        self.turn = threading.Lock()
        self.turn.acquire()


class _Clock:
    def __init__(self):
        self.elapsed_s = 0.0
        self._waiting = []
        self._own = threading.local()
        self._own.player = _Player()

    @property
    def has_this_thread(self):
        return getattr(self._own, "player", None) is not None

    def wait(self, timeout_s=None, is_ready=bool):
        """Gives whether it became ready in time."""
        player = self._own.player
        if player.must_end:
            raise _Ended
        player.deadline_s = math.inf if timeout_s is None else self.elapsed_s + timeout_s
        player.is_ready = is_ready
        self._waiting.append(player)
        self._pass_turn()
        try:
            player.turn.acquire()
        except BaseException:  # Ctrl-C or the test's timeout, whose clean-up needs the turn too
            player.deadline_s = 0.0
            player.turn.acquire(timeout=5)
            raise
        if player.must_end:
            raise _Ended
        return is_ready()

    def start(self, thread, really_start):
        player, run = _Player(), thread.run

        def run_in_turns():
            self._own.player = player
            player.turn.acquire()
            try:
                with contextlib.suppress(_Ended):
                    run()
            finally:
                self._own.player, thread.has_run = None, True
                self._pass_turn()

        thread.run, thread.has_run = run_in_turns, False
        starter, self._own.player = self._own.player, None  # starting really waits for the thread
        try:
            really_start(thread)
        finally:
            self._own.player = starter
        self._waiting.append(player)

    def end(self):
        self.wait(0)
        for player in self._waiting:
            player.deadline_s, player.must_end = 0.0, True
        self.wait(0)
        self._own.player = None

    def _pass_turn(self):
        self.elapsed_s += _TURN_S
        while True:
            for player in self._waiting:
                if player.deadline_s <= self.elapsed_s or player.is_ready():
                    self._waiting.remove(player)
                    player.turn.release()
                    return
            if (nearest_s := min(player.deadline_s for player in self._waiting)) < math.inf:
                self.elapsed_s = nearest_s
            else:
                select.select([], [], [], 0.01)  # a deadlock, which the test's timeout will show


class _Selector(selectors.DefaultSelector):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        self._clock.wait(timeout, functools.partial(_has_event, self, select.POLLIN))
        return super().select(0)


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor, function, *arguments):
        async def inline():
            return function(*arguments)

        return self.create_task(inline())

    def add_signal_handler(self, number, callback):
        """A thread that stands for a process is signalled through its `handlers`."""
        threading.current_thread().handlers[number] = functools.partial(self.call_soon_threadsafe, callback)


def _has_event(file, event):
    if file.fileno() < 0:  # another thread has closed it
        return True
    poll = select.poll()
    poll.register(file, event)
    return bool(poll.poll(0))


@contextlib.contextmanager
def virtual_time():
    clock = _Clock()
    with pytest.MonkeyPatch.context() as patch:

        def instead_of(owner, name):
            """For the clock's threads alone. The replacement gets the real function first."""
            real = getattr(owner, name)

            def install(virtual):
                def either(*arguments, **options):
                    if clock.has_this_thread:
                        return virtual(real, *arguments, **options)
                    return real(*arguments, **options)

                patch.setattr(owner, name, either)

            return install

        _replace_clocks(clock, instead_of)
        _replace_threads(clock, instead_of)
        _replace_sockets(clock, instead_of)
        _replace_loops(clock, instead_of)
        try:
            yield
        finally:
            clock.end()


def _replace_clocks(clock, instead_of):
    to_whole_second_s = -now_s() % 1  # so that a log's stamps are cut alike in every run
    for name in ("time", "monotonic", "perf_counter"):
        start_s = getattr(time, name)() + to_whole_second_s
        instead_of(time, name)(lambda _, start_s=start_s: start_s + clock.elapsed_s)
    instead_of(time, "process_time")(lambda _: 0.0)
    instead_of(time, "sleep")(lambda _, seconds: clock.wait(seconds))


def _replace_threads(clock, instead_of):
    instead_of(threading.Thread, "start")(lambda real, thread: clock.start(thread, real))
    instead_of(threading.Event, "wait")(lambda _, event, timeout=None: clock.wait(timeout, event.is_set))

    @instead_of(threading.Thread, "join")
    def join(real, thread, timeout=None):
        if clock.wait(timeout, lambda: thread.has_run):
            real(thread)


def _replace_sockets(clock, instead_of):
    def wait_for(link, event):
        timeout_s = link.gettimeout()
        if timeout_s != 0 and not clock.wait(timeout_s, functools.partial(_has_event, link, event)):
            raise TimeoutError("timed out")

    def when_readable(real, link, *arguments):
        wait_for(link, select.POLLIN)
        return real(link, *arguments)

    instead_of(socket.socket, "accept")(when_readable)
    instead_of(socket.socket, "recv_into")(when_readable)

    @instead_of(socket.socket, "recv")
    def recv(real, link, size, flags=0):
        if not flags & socket.MSG_DONTWAIT:
            wait_for(link, select.POLLIN)
        return real(link, size, flags)

    @instead_of(socket.socket, "sendall")
    def sendall(_, link, data):
        left = memoryview(data)
        while left:
            wait_for(link, select.POLLOUT)
            left = left[link.send(left, socket.MSG_DONTWAIT) :]


def _replace_loops(clock, instead_of):
    """uvloop keeps its own time, so asyncio's loop stands in for it."""

    def new_loop(*_):
        return _Loop(_Selector(clock))

    instead_of(asyncio, "new_event_loop")(new_loop)
    instead_of(uvloop, "new_event_loop")(new_loop)

    @instead_of(uvloop, "run")
    def run(_, main):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(main)
