"""What the panel shows of a test."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import gevent
import msgspec
import psutil
from msgspec import Struct

from batchscope.analysis.diagnosis.early_end import UNFINISHED_MARK
from batchscope.analysis.report.plain_words import what_is_wrong, what_it_gives
from batchscope.analysis.stats.curve import load_of
from batchscope.children import run_child
from batchscope.cli.locust_session import Test
from batchscope.records.finding import Cause, Finding
from batchscope.records.load import Level
from batchscope.runtime import now_s
from batchscope.terminal import printable
from batchscope.workflows.live_figures import Figures
from batchscope.workflows.session import Session

_LEAST_PAUSE_S = 8
_PAUSE_OVER_WORK = 4
_NOTICE_S = 10
_NICENESS = 19


class LevelRow(Figures, kw_only=True):
    load: str
    failed: int
    flaws: list[str]


class Verdict(Struct):
    headline: str
    seen: str
    fix: str
    gain: str | None
    others: list[Cause]
    is_well: bool

    @classmethod
    def of(cls, findings: list[Finding], lead: str = "") -> "Verdict":
        first, gain = findings[0], findings[0].predicted_gain
        return cls(
            headline=what_is_wrong(first, lead),
            seen=f"{first.summary.removesuffix(UNFINISHED_MARK)} ({first.cause}, {first.confidence})",
            fix=first.fix,
            gain=what_it_gives(gain) if gain else None,
            others=sorted({each.cause for each in findings} - {first.cause, Cause.HEALTHY}),
            is_well=first.cause is Cause.HEALTHY,
        )


class Panel(Struct, kw_only=True):
    doing: str | None = None  # None once the test has ended
    error: str | None = None
    caption: str | None = None
    simulated: bool = False
    live: Figures | None = None
    running: int | None = None
    waiting: int | None = None
    levels: list[LevelRow] = []
    verdict: Verdict | None = None
    folder: str | None = None
    host: str = ""  # that Locust's header should show


class _Analysis(Struct):
    findings: list[Finding]


class Panels:
    def __init__(self, test: Test) -> None:
        self._test = test
        self._so_far: tuple[Session, int, Verdict] | None = None
        self._due_s = self._notice_until_s = 0.0
        self._notice: str | None = None

    def tell(self, notice: str) -> None:
        self._notice, self._notice_until_s = notice, now_s() + _NOTICE_S

    def now(self) -> Panel:
        test, session, result = self._test, self._test.session, self._test.result
        panel = Panel(doing=test.doing, error=self._notice if now_s() < self._notice_until_s else test.error)
        if session:
            levels, live = session.levels, session.live
            assert live
            panel.doing, panel.caption = test.doing or session.doing, session.caption
            panel.simulated, panel.live = session.setup.target.simulated, live.at(now_s())
            panel.running, panel.waiting = session.watch.running_and_waiting()
            panel.levels = list(map(_row, levels))
            if live.error:
                panel.error = printable(f"The latest request failed: {live.error}")
            elif test.users and test.users.is_settled:
                if now_s() >= self._due_s:
                    self._due_s = float("inf")
                    gevent.spawn(self._diagnose, session, len(levels))
                if self._so_far and self._so_far[:2] == (session, len(levels)):
                    panel.verdict = self._so_far[2]
            panel.folder = str(session.run.path) if panel.verdict or levels else None
        elif result:
            panel.caption, panel.folder = result.caption, str(result.folder)
            panel.levels = list(map(_row, result.analysis.levels or []))
            panel.verdict = Verdict.of(result.analysis.findings)
            panel.simulated = any(finding.simulated for finding in result.analysis.findings)
        return panel

    def report(self) -> bytes | None:
        session, result = self._test.session, self._test.result
        if not (folder := session.run.path if session else result and result.folder):
            return None
        with tempfile.TemporaryDirectory() as scratch:
            page = Path(scratch, "report.html")
            _run_apart("report", str(Path(folder).absolute()), "--out", str(page))
            return page.read_bytes() if page.exists() else None

    def _diagnose(self, session: Session, finished_levels: int) -> None:
        start_s = now_s()
        try:
            # The test may end meanwhile, and close the session's files.
            with contextlib.suppress(ValueError, OSError):
                session.store_server_side()
                printed = _run_apart("analyze", str(session.run.path.absolute()), "--json")
                findings = msgspec.json.decode(printed, type=_Analysis).findings
                self._so_far = session, finished_levels, Verdict.of(findings, "So far, ")
        finally:
            self._due_s = now_s() + max(_LEAST_PAUSE_S, _PAUSE_OVER_WORK * (now_s() - start_s))


def _run_apart(*arguments: str) -> bytes:
    """In this process, the work would hold up the clients' timestamps."""
    with run_child("batchscope", *arguments, stderr=subprocess.DEVNULL) as child:
        with contextlib.suppress(psutil.Error):
            psutil.Process(child.pid).nice(_NICENESS)
        assert child.stdout
        printed: bytes = child.stdout.read()
        child.wait()
        return printed


def _row(level: Level) -> LevelRow:
    return LevelRow(
        load=str(load_of(level)),
        output_tokens_per_s=level.output_tokens_per_s,
        ttft_ms=level.ttft_ms,
        itl_ms=level.itl_ms,
        failed=level.failed,
        flaws=["invalid"] * (not level.valid)
        + ["overloaded"] * level.overloaded
        + ["unfinished"] * level.unfinished,
    )
