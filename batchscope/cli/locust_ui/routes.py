"""Add our panel to Locust's page, and check its form before a test starts."""

import functools
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import msgspec
from flask import Response, jsonify, make_response, request
from locust.runners import STATE_CLEANUP, STATE_RUNNING, STATE_STOPPING
from msgspec import structs
from werkzeug.datastructures import ImmutableMultiDict

from batchscope.cli.locust_session import Test, in_locusts_terms
from batchscope.cli.locust_ui.panel import Panels
from batchscope.errors import InputError
from batchscope.records.settings import Scenario

View = Callable[[], Any]
ScenarioOf = Callable[[Mapping[str, Any]], Scenario]
_PREFIX = "/batchscope"


class Page:
    def __init__(self, environment: Any, test: Test, scenario_of: ScenarioOf) -> None:
        self._environment, self._test, self._scenario_of = environment, test, scenario_of
        self._panels = Panels(test)
        ui, base = environment.web_ui, environment.parsed_options.web_base_path + _PREFIX
        guarded, views = ui.auth_required_if_enabled, ui.app.view_functions
        for name, around in (("index", self._index), ("swarm", self._swarm), ("request_stats", _stats)):
            views[f"locust.{name}"] = guarded(
                functools.wraps(around)(functools.partial(around, views[f"locust.{name}"]))
            )
        ui.app.add_url_rule(f"{base}/panel", view_func=guarded(self._panel))
        ui.app.add_url_rule(f"{base}/report", view_func=guarded(self._report))
        ui.update_template_args = functools.partial(self._update_template_args, ui.update_template_args)

    def _update_template_args(self, locusts: View) -> None:
        """Locust fills its form from the command line, and so forgets what was typed."""
        locusts()
        arguments = self._environment.web_ui.template_args
        arguments["state"] = _shown_state(arguments["state"])
        arguments["host"] = self._environment.host or ""  # Locust falls back on that of the test before
        arguments["missing_host_warning"] = False  # with none, the built-in engine is started
        for name, option in arguments["extra_options"].items():
            if not option["is_secret"]:
                option["default_value"] = getattr(self._environment.parsed_options, name)

    def _index(self, locusts: View) -> Response:
        page, panel = make_response(locusts()), files(__package__).joinpath("panel.html").read_bytes()
        before, end, after = page.get_data().rpartition(b"</body>")
        page.set_data(before + panel + end + after if end else after)
        return page

    def _swarm(self, locusts: View) -> Any:
        """What cannot start is refused here, where the form shows why and stays as it is."""
        test = self._test
        options = test.options | request.form.to_dict()
        if test.doing:
            return _refusal(f"One test runs at a time, and this one is {test.doing}.")
        if test.is_running:
            if not (why := self._why_not_edit(options)):
                return locusts()
            self._panels.tell(why)  # Locust closes the form of an edit whatever the answer
            return _refusal(why)
        test.stop()  # a master with no workers leaves one open
        with test.reporting():
            test.open(self._scenario_of(options), options["out"])
        if not test.session:
            return _refusal(test.error)
        if test.is_stepped:  # the sweep sets the users, and would else wait for Locust to spawn these
            request.form = ImmutableMultiDict(request.form.to_dict(flat=False) | {"user_count": ["1"]})
        reply = make_response(locusts())
        if not reply.get_json()["success"]:
            test.stop()
            test.error = None
        return reply

    def _why_not_edit(self, options: Mapping[str, Any]) -> str | None:
        if self._test.is_stepped:
            return "The sweep sets the users of this test. Stop it first."
        try:
            is_same = self._scenario_of(options) == self._test.scenario
        except InputError as error:
            return in_locusts_terms(str(error))
        return None if is_same else "Only the users can change while a test runs. Stop it first."

    def _panel(self) -> Response:
        panel = structs.replace(self._panels.now(), host=self._environment.host or "")
        return Response(msgspec.json.encode(panel), mimetype="application/json")

    def _report(self) -> Response:
        page = self._panels.report()
        return Response(page) if page else Response("Nothing is measured yet.", 404, mimetype="text/plain")


def _refusal(message: str | None) -> Response:
    return jsonify(success=False, message=message)


def _shown_state(state: str) -> str:
    """The page stops asking once it sees a state between running and stopped, and so would keep it."""
    return STATE_RUNNING if state in (STATE_CLEANUP, STATE_STOPPING) else state


def _stats(locusts: View) -> Response:
    report = make_response(locusts()).get_json()
    report["state"] = _shown_state(report["state"])
    for row in report["stats"]:
        row.update({name: round(value, 1) for name, value in row.items() if isinstance(value, float)})
    return jsonify(report)
