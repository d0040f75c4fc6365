"""What `locust -f scenarios/llm.py` runs: its options, and the listeners that run our tests."""

import argparse
import functools
import logging
import re
import signal
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gevent
import gevent.lock
from locust import events
from locust.runners import MasterRunner, WorkerRunner

from batchscope.cli.flags import ENGINE_FLAGS
from batchscope.cli.load_flags import LOAD_FLAGS
from batchscope.cli.locust_session import Test
from batchscope.cli.locust_ui.routes import Page
from batchscope.errors import InputError
from batchscope.loadgen.drivers.locust_worker import LlmUser, Worker
from batchscope.records.settings import Scenario
from batchscope.workflows.scenario import flag_of, refuse_literal_headers, settle

__all__ = ["LlmUser"]

_LOCUSTS_OWN = ("url", "driver", "processes", "profile")
_LOAD = [name for name in LOAD_FLAGS if name not in _LOCUSTS_OWN]
_ENGINE = [name for name in ENGINE_FLAGS if name not in _LOCUSTS_OWN]
_IN_WEB_UI = ("protocol", "model", "isl", "osl", "concurrency", "rate", "requests", "duration", "slo")
_OWN_HELP = {
    "concurrency": "A sweep's clients at each level, such as 1,50,100. Without it, the users are the load.",
    "duration": "Seconds for each level of a sweep; else from when all users run.",
    "requests": "Requests for each level of a sweep; else in all.",
    "osl": "Tokens in each reply: 128, 64-256, lognormal:512,400...",
}
_LOOPBACK = "127.0.0.1"


def _scenario_of(runner: Any, options: Mapping[str, Any]) -> Scenario:
    _refuse_repeats(sys.argv[1:])
    load, engine = (
        {n: v for n in names if (v := options[n]) not in ("", None)} for names in (_LOAD, _ENGINE)
    )
    if options["host"]:
        load["url"] = options["host"]
    scenario = settle(Path(options["scenario"]) if options["scenario"] else None, load, engine)
    if isinstance(runner, MasterRunner):
        refuse_literal_headers(scenario.load, options["master_bind_host"])
    return scenario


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
    parser.add_argument(
        "--scenario", default="", help="A YAML file of settings. Its levels replace the users."
    )
    parser.add_argument("--out", default="", help="The run folder to make.")
    for name in (*_LOAD, *_ENGINE):
        kind, flag = (LOAD_FLAGS | ENGINE_FLAGS)[name]
        options = {
            "dest": name,
            "help": _OWN_HELP.get(name, flag.help).replace("%", "%%"),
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
    options, test = environment.parsed_options, Test(environment)
    scenario_of = functools.partial(_scenario_of, environment.runner)

    def open_as_given() -> None:
        with test.reporting():
            test.open(scenario_of(test.options), options.out)

    def start(**_: object) -> None:
        if not test.session:  # the web UI's form opens its own
            open_as_given()
        test.start()

    environment.events.test_start.add_listener(start)
    environment.events.test_stopping.add_listener(test.stop)
    environment.events.quitting.add_listener(test.stop)
    if environment.web_ui:
        Page(environment, test, scenario_of)
    if options.headless or options.autostart:
        open_as_given()  # here, so that --run-time does not count a model's loading
        if not test.session:
            environment.runner.quit()
            sys.exit(environment.process_exit_code)
        if test.is_stepped:
            options.num_users = 1


events.init_command_line_parser.add_listener(_add_options)  # type: ignore[no-untyped-call]
events.init.add_listener(_begin)  # type: ignore[no-untyped-call]
