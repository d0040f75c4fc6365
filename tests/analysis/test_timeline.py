"""In a long log, when each cause held."""

import pytest

from batchscope.analysis.report.terminal import render_finding
from tests.support.lines import vllm_run
from tests.support.reading import findings_of

MINUTE = 6  # lines
HEALTHY, CAPPED, FULL = (60, 0, 20), (64, 70, 30), (21, 80, 99)
IDLE, STUCK = (0, 0, 0, {"prompt": 0}), (9, 30, 30, {"prompt": 0, "output": 0})


def findings_over(*stretches):
    return findings_of(*vllm_run(*(row for row, minutes in stretches for _ in range(minutes * MINUTE))))


def test_each_cause_has_its_share_of_the_busy_time_and_its_spans():
    findings = findings_over((CAPPED, 10), (IDLE, 60), (FULL, 30), (HEALTHY, 50), (CAPPED, 10))
    assert [(finding.cause, finding.time_share) for finding in findings] == [
        ("kv_pool_exhausted", pytest.approx(0.3, abs=0.02)),
        ("batch_size_cap", pytest.approx(0.2, abs=0.02)),
        ("healthy", pytest.approx(0.5, abs=0.02)),
    ]
    assert "of the busy time: 09-20 10:00:00 to 09-20 10:09:50; 09-20 12:30:00 to" in render_finding(
        findings[1], 200
    )


def test_healthy_never_stands_above_a_fault_however_brief():
    assert [f.cause for f in findings_over((HEALTHY, 60), (FULL, 2), (HEALTHY, 30))] == [
        "kv_pool_exhausted",
        "healthy",
    ]


def test_a_long_light_load_does_not_hide_the_loaded_part():
    assert findings_over(((2, 0, 1), 110), (FULL, 5))[0].cause == "kv_pool_exhausted"


def test_a_stall_at_the_end_comes_first_however_long_the_log():
    assert findings_over((CAPPED, 100), (STUCK, 2))[0].cause == "engine_stalled"


def test_one_cause_throughout():
    (finding,) = findings_over((FULL, 30))
    assert (finding.time_share, finding.confidence) == (1, "certain")
