"""What `locust -f scenarios/llm.py` runs: its options, and a sweep's session around each test."""

import argparse
import contextlib
import logging
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gevent
import gevent.lock
from locust import events
from locust.runners import MasterRunner, WorkerRunner

from batchscope.cli.flags import ENGINE_FLAGS
from batchscope.cli.load_flags import LOAD_FLAGS
from batchscope.cli.output import print_sweep
from batchscope.errors import BatchscopeError, InputError, describe
from batchscope.loadgen.drivers.locust_master import LocustDriver, Workers
from batchscope.loadgen.drivers.locust_worker import LlmUser, Worker, let_grpc_yield
from batchscope.records.settings import Scenario
from batchscope.terminal import printable
from batchscope.workflows.locust_users import UserLevels
from batchscope.workflows.outcome import claim_folder, conclude
from batchscope.workflows.scenario import flag_of, refuse_literal_headers, settle
from batchscope.workflows.session import Session, open_session
from batchscope.workflows.sweep import Levels

__all__ = ["LlmUser"]

_LOCUSTS_OWN = ("url", "driver", "processes", "profile")
_LOAD = [name for name in LOAD_FLAGS if name not in _LOCUSTS_OWN]
_ENGINE = [name for name in ENGINE_FLAGS if name not in _LOCUSTS_OWN]
_IN_WEB_UI = ("protocol", "model", "isl", "osl", "concurrency", "rate", "requests", "duration", "slo")
_LOOPBACK = "127.0.0.1"
_log = logging.getLogger("batchscope")


class _Test:
    """From Locust's start of a test to its stop. The web UI may run many."""

    def __init__(self, environment: Any) -> None:
        self._environment, self._options = environment, environment.parsed_options
        self._workers = Workers(environment.runner)
        self._stack = contextlib.ExitStack()
        self._session: Session | None = None
        self._users: UserLevels | None = None
        self._greenlet: Any = None
        self._stopping = gevent.lock.Semaphore()

    def open(self) -> bool:
        with self._reporting():
            if self._session is None:
                out = Path(self._options.out) if self._options.out else None
                scenario = self._scenario()
                let_grpc_yield(scenario.load)
                self._session = self._stack.enter_context(self._opened(scenario, out))
            return True
        return False

    @contextlib.contextmanager
    def _opened(self, scenario: Scenario, out: Path | None) -> Iterator[Session]:
        with claim_folder(out) as run, open_session(scenario, run) as session:
            yield session

    @property
    def is_stepped(self) -> bool:
        assert self._session
        load = self._session.load
        return bool(load.concurrency or load.rate or load.speedup or load.search)

    def start(self, **_: object) -> None:
        self._workers.reset()
        self._greenlet = gevent.spawn(self._run, self.open())

    def stop(self, **_: object) -> None:
        with self._stopping:  # on Ctrl-C, Locust stops the test from two greenlets
            self._finish()

    def _finish(self) -> None:
        greenlet, self._greenlet = self._greenlet, None
        if greenlet is not None and greenlet is not gevent.getcurrent():
            greenlet.kill()
            if self._session and self._users is None:
                _log.warning("The test was stopped before the sweep's last level had finished.")
                self._workers.ask("abort", {worker: {} for worker in self._workers.enrolled})
        session, users, self._session, self._users = self._session, self._users, None, None
        with self._reporting():
            if users:
                users.finish()
        self._stack.close()
        if session is None:
            return
        session.run.discard_if_unused()
        if session.run.exists():
            result = conclude(session.run)
            print_sweep(result.caption, result.analysis, result.folder)
        else:
            _log.warning("No request was served, so there is nothing to diagnose.")

    def _run(self, is_open: bool) -> None:
        with self._reporting():
            if is_open and self._session and self.is_stepped:
                Levels(self._session, LocustDriver(self._workers, self._session.setup)).run()
            elif is_open and self._session:
                self._users = UserLevels(self._session, self._workers)
                self._users.run()
        self.stop()
        runner = self._environment.runner
        (runner.quit if self._options.headless else runner.stop)()

    def _scenario(self) -> Scenario:
        options = self._options
        _refuse_repeats(sys.argv[1:])
        load, engine = (
            {n: v for n in names if (v := getattr(options, n)) not in ("", None)}
            for names in (_LOAD, _ENGINE)
        )
        if host := self._environment.host:
            load["url"] = host
        scenario = settle(Path(options.scenario) if options.scenario else None, load, engine)
        if isinstance(self._environment.runner, MasterRunner):
            refuse_literal_headers(scenario.load, options.master_bind_host)
        return scenario

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (BatchscopeError, OSError) as error:
            self._environment.process_exit_code = getattr(error, "exit_status", InputError.exit_status)
            _log.error(printable(describe(error)))


def _refuse_repeats(arguments: list[str]) -> None:
    given = Counter(re.sub("^--(no-)?", "--", word.partition("=")[0]) for word in arguments)
    for flag in map(flag_of, {*_LOAD, *_ENGINE, "scenario", "out"} - {"header"}):
        if given[flag] > 1:
            raise InputError(f"{flag} is given {given[flag]} times. Give it once.")


def _add_options(parser: Any) -> None:
    # Whoever reaches the web UI can send the load, and its key, to a host of their own.
    parser.set_defaults(web_host=_LOOPBACK)
    if any(word.partition("=")[0] == "--processes" for word in sys.argv):  # so the workers are here
        parser.set_defaults(master_bind_host=_LOOPBACK)
    parser.add_argument("--scenario", default="", help="A YAML file of settings.")
    parser.add_argument("--out", default="", help="The run folder to make.")
    for name in (*_LOAD, *_ENGINE):
        kind, flag = (LOAD_FLAGS | ENGINE_FLAGS)[name]
        options = {
            "dest": name,
            "help": flag.help.replace("%", "%%"),
            "include_in_web_ui": name in _IN_WEB_UI,
        }
        dashed = name.replace("_", "-")
        if kind is bool:
            parser.add_argument(f"--{dashed}", action=argparse.BooleanOptionalAction, **options)
        elif name == "header":
            parser.add_argument("--header", action="append", **options)
        else:
            parser.add_argument(f"--{dashed}", default="", **options)


def _interrupt_between_greenlets() -> None:
    """Python raises Ctrl-C in whichever greenlet is running, which would die with its records half sent."""
    main = gevent.getcurrent()

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C waits for nothing
        gevent.get_hub().loop.run_callback_threadsafe(main.throw, KeyboardInterrupt)

    signal.signal(signal.SIGINT, interrupt)


def _begin(environment: Any, **_: object) -> None:
    # Users are only counted in a stepped run, so their rate of spawning does not matter.
    logging.getLogger("locust.runners").addFilter(
        lambda entry: "spawn rate is very high" not in entry.getMessage()
    )
    if not isinstance(environment.runner, MasterRunner):
        LlmUser.worker = Worker(environment)
    if not isinstance(environment.runner, WorkerRunner):
        _lead(environment)
    _interrupt_between_greenlets()  # last, so that a model's loading can be interrupted at once


def _lead(environment: Any) -> None:
    options, test = environment.parsed_options, _Test(environment)
    environment.events.test_start.add_listener(test.start)
    environment.events.test_stopping.add_listener(test.stop)
    environment.events.quitting.add_listener(test.stop)
    if not options.headless:
        return
    if not test.open():  # here, so that --run-time does not count a model's loading
        environment.runner.quit()
        sys.exit(environment.process_exit_code)
    if test.is_stepped:
        options.num_users = 1


events.init_command_line_parser.add_listener(_add_options)  # type: ignore[no-untyped-call]
events.init.add_listener(_begin)  # type: ignore[no-untyped-call]
