"""A log that is given beside a run is lined up with it by its traffic."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest

import batchscope
from tests.support import lines
from tests.support.records import level

START_S = datetime(2026, 3, 5, 12, tzinfo=UTC).timestamp()
HOUR_S = 3600


@pytest.fixture
def run(tmp_path):
    """Two minutes of 64 clients, of whom 14 ran."""
    folder = tmp_path / "run"
    folder.mkdir()
    shutil.copy(Path(__file__).parents[1] / "data" / "formats-v1" / "crashed-run" / "run.json", folder)
    spans = [(2, 2, START_S - 60, START_S), (64, 14, START_S, START_S + 120)]
    levels = [level(n, 30 * b, b, start_s=s, full_load_end_s=e, end_s=e) for n, b, s, e in spans]
    (folder / "levels.jsonl").write_bytes(b"".join(msgspec.json.encode(x) + b"\n" for x in levels))
    return folder


def logged(path, ahead_s, *, has_the_run=True, other=(3, 0, 4)):
    """Eighteen hours of other traffic, with the run in it."""
    rows = []
    for at_s in range(-9 * HOUR_S, 9 * HOUR_S, 10):
        row = (14, 50, 99) if 0 <= at_s < 120 else (2, 0, 9) if -60 <= at_s < 0 else other
        stamp = datetime.fromtimestamp(START_S + at_s + ahead_s + 3, UTC)
        line = lines.vllm(*row if has_the_run else other)
        rows.append(line.replace("09-20 10:00:00", f"{stamp:%Y-%m-%d %H:%M:%S}"))
    path.write_text("\n".join(rows) + "\n")
    return path


@pytest.mark.parametrize("other", [(3, 0, 4), (14, 0, 20)])
@pytest.mark.parametrize("ahead_s", [0, -8 * HOUR_S, 5.5 * HOUR_S, 2 * HOUR_S + 400])
def test_the_runs_own_minutes_are_judged_in_any_zone(run, tmp_path, ahead_s, other):
    (finding,) = batchscope.analyze(run, logged(tmp_path / "s.log", ahead_s, other=other)).findings
    assert (finding.cause, "at concurrency 64" in finding.basis) == ("kv_pool_exhausted", True)
    assert any("lined up with the load" in each for each in finding.evidence) == bool(ahead_s)


def bursts(path, ahead_s, rows_by_start_s, seconds=120):
    rows = [
        (start_s + at_s, row) for start_s, row in rows_by_start_s.items() for at_s in range(3, seconds, 10)
    ]
    stamps = [
        f"{datetime.fromtimestamp(START_S + at_s + ahead_s, UTC):%Y-%m-%d %H:%M:%S}" for at_s, _ in rows
    ]
    text = (lines.vllm(*row).replace("09-20 10:00:00", x) for x, (_, row) in zip(stamps, rows, strict=True))
    path.write_text("\n".join(text) + "\n")
    return path


@pytest.mark.parametrize(
    ("ahead_s", "rows", "seconds", "words"),
    [
        (0, {0: (13, 50, 99), HOUR_S: (14, 50, 20)}, 120, "kv_pool_exhausted"),
        (-8 * HOUR_S, {0: (4, 12, 99)}, 120, "kv_pool_exhausted"),  # one of four replicas
        (-8 * HOUR_S, {0: (14, 50, 99), HOUR_S: (14, 50, 20)}, 120, "2 stretches of it look alike"),
        (0, {-9000: (14, 50, 99)}, 1000, "its times do not line up"),
    ],
)
def test_no_offset_is_made_up(run, tmp_path, ahead_s, rows, seconds, words):
    finding = batchscope.analyze(run, bursts(tmp_path / "s.log", ahead_s, rows, seconds)).findings[0]
    assert words in " ".join([finding.cause, *finding.evidence])


@pytest.mark.parametrize("other", [(3, 0, 4), (60, 0, 20)])
def test_a_log_of_other_traffic_is_said_not_to_match(run, tmp_path, other):
    analysis = batchscope.analyze(run, logged(tmp_path / "s.log", 0, has_the_run=False, other=other))
    assert "s.log does not match this load" in json.dumps(analysis.findings[0].evidence)
    assert "healthy" not in [finding.cause for finding in analysis.findings]
