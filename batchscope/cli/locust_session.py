"""A sweep's session around each of Locust's tests."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gevent
import gevent.lock

from batchscope.cli.output import print_sweep
from batchscope.errors import BatchscopeError, InputError, describe
from batchscope.loadgen.drivers.locust_master import LocustDriver, Workers
from batchscope.loadgen.drivers.locust_worker import let_grpc_yield
from batchscope.records.settings import Scenario
from batchscope.runtime import now_s
from batchscope.terminal import printable
from batchscope.workflows.live_figures import LiveFigures
from batchscope.workflows.locust_users import UserLevels
from batchscope.workflows.outcome import Sweep, claim_folder, conclude
from batchscope.workflows.session import Session, open_session
from batchscope.workflows.sweep import Levels

_log = logging.getLogger("batchscope")
# Locust has its own name for the first, and its own use for the second, which only a scenario can set.
_RESPELLED = {"--url": "--host", "--profile": "engine.profile"}
_COMMAND_OR_FLAG = re.compile(r"diagnose sweep[^`\n]*|(?<![\w-])--[\w-]+")


def in_locusts_terms(message: str) -> str:
    """Messages name `diagnose sweep`'s flags. A command that one quotes stays as it is."""
    return _COMMAND_OR_FLAG.sub(lambda found: _RESPELLED.get(found[0], found[0]), message)


class Test:
    """From Locust's start of a test to its stop. The web UI may run many."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._workers = Workers(environment.runner)
        self._stack = contextlib.ExitStack()
        self._greenlet: Any = None
        self._stopping = gevent.lock.Semaphore()
        self.scenario: Scenario | None = None  # as asked for, before the server filled in the rest
        self.session: Session | None = None
        self.users: UserLevels | None = None
        self.doing: str | None = None  # before the session, and after it
        self.error: str | None = None
        self.result: Sweep | None = None

    def open(self, scenario: Scenario, out: str) -> None:
        self.scenario = scenario
        self.error = self.result = self._environment.process_exit_code = None
        self.doing = "asking the server" if scenario.load.url else "starting the built-in engine"
        let_grpc_yield(scenario.load)
        try:
            self.session = self._stack.enter_context(_opened(scenario, Path(out) if out else None))
        finally:
            self.doing = None
        if self._environment.web_ui:
            self.session.live = LiveFigures(now_s())

    @property
    def options(self) -> dict[str, Any]:
        """Locust keeps the form's host apart from its other options."""
        return dict(vars(self._environment.parsed_options), host=self._environment.host)

    @property
    def is_stepped(self) -> bool:
        assert self.session
        load = self.session.load
        return bool(load.concurrency or load.rate or load.speedup or load.search)

    @property
    def is_running(self) -> bool:
        return self._greenlet is not None

    def start(self) -> None:
        self._workers.reset()
        self._greenlet = gevent.spawn(self._run)

    def stop(self, **_: object) -> None:
        with self._stopping:  # on Ctrl-C, Locust stops the test from two greenlets
            self.doing = "waiting for the last requests, and diagnosing" if self.session else None
            try:
                self._finish()
            finally:
                self.doing = None

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except (BatchscopeError, OSError) as error:
            self._environment.process_exit_code = getattr(error, "exit_status", InputError.exit_status)
            self.error = printable(in_locusts_terms(describe(error)))
            _log.error(self.error)

    def _warn(self, message: str) -> None:
        self.error = self.error or message
        _log.warning(message)

    def _finish(self) -> None:
        greenlet, self._greenlet = self._greenlet, None
        if greenlet is not None and greenlet is not gevent.getcurrent():
            greenlet.kill()
            if self.session and self.users is None:
                self._warn(f"The sweep was stopped before its end ({self.session.doing}).")
                self._workers.ask("abort", {worker: {} for worker in self._workers.enrolled})
        users, self.users = self.users, None
        with self.reporting():
            if users:
                users.finish()
        session, self.session = self.session, None
        self._stack.close()
        if session is None:
            return
        session.run.discard_if_unused()
        if not session.run.exists():
            self._warn("No reply had ended, so there is nothing to diagnose.")
            return
        with self.reporting():
            result = self.result = conclude(session.run)
            print_sweep(result.caption, result.analysis, result.folder)

    def _run(self) -> None:
        with self.reporting():
            if self.session and self.is_stepped:
                Levels(self.session, LocustDriver(self._workers, self.session.setup)).run()
            elif self.session:
                self.users = UserLevels(self.session, self._workers)
                self.users.run()
        self.stop()
        runner = self._environment.runner
        (runner.quit if self._environment.parsed_options.headless else runner.stop)()


@contextlib.contextmanager
def _opened(scenario: Scenario, out: Path | None) -> Iterator[Session]:
    with claim_folder(out) as run, open_session(scenario, run) as session:
        yield session
