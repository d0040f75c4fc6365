"""Replay what real servers showed, and incidents rebuilt from public reports. Causes are model-labelled.

known_misses.txt lists the checks that fail today. One that passes is an error, until it leaves the list.
"""

import functools
from pathlib import Path

import pytest
import yaml

from batchscope.errors import InputError
from batchscope.workflows.analyze import analyze
from benchmarks.real_servers.cases import draw_cases
from benchmarks.real_servers.cliffs import cliff_of
from benchmarks.real_servers.conversations import draw_conversations
from benchmarks.real_servers.fleets import draw_fleets
from benchmarks.real_servers.recording import RECORDINGS, Store
from benchmarks.real_servers.score import answers

OUTSIDE = Path(__file__).parents[3] / "shared"
KNOWN_MISSES = set((Path(__file__).parent / "known_misses.txt").read_text().split())
EVERY = [f"{path.parent.name}/{path.stem}" for path in sorted(RECORDINGS.glob("*/*.json"))]
CLIFFS = [name for name in EVERY if name.endswith("cliff")]
RECORDED = [name for name in EVERY if name not in CLIFFS]
EXACT = {"llamacpp": 3, "sglang": 5, "tgi": 2, "trtllm": 1, "trtllm-triton": 5, "vllm": 8}
SETS = ("cases", "mismatches", "real-servers/cases", "measured/vllm-h100")
INCIDENTS = [
    f"{folder}/{path.parent.name}"
    for folder in SETS
    for path in sorted(OUTSIDE.glob(f"{folder}/*/case.yaml"))
]


def checks(*parts_of_each):
    known = pytest.mark.xfail(reason="a known miss", raises=AssertionError, strict=True)
    return [
        pytest.param(*parts, id=(key := ":".join(parts)), marks=[known] * (key in KNOWN_MISSES))
        for parts in parts_of_each
    ]


def recording_of(name):
    return Store(RECORDINGS / Path(name).parent).read(Path(name).name)


@functools.cache
def answers_to(name):
    return {each.evidence: each for each in answers(Store(RECORDINGS / Path(name).parent), Path(name).name)}


def recorded_checks():
    for name in RECORDED:
        case = recording_of(name).case
        for evidence in ("sweep", "log", "scrapes")[: 2 if case.setup.server == "ollama" else 3]:
            for check in ("cause",) if case.is_healthy else ("cause", "fix", "gain"):
                yield name, evidence, check


@pytest.mark.parametrize(("name", "evidence", "check"), checks(*recorded_checks()))
def test_a_recording(name, evidence, check):
    answer = answers_to(name)[evidence]
    assert {"cause": answer.is_right, "fix": answer.helps, "gain": answer.is_in_range}[check], str(answer)


@pytest.mark.parametrize("name", checks(*([name] for name in INCIDENTS)))
def test_an_incident(name):
    case = yaml.safe_load((OUTSIDE / name / "case.yaml").read_text())
    try:
        finding = analyze([OUTSIDE / name / file for file in case["inputs"]]).findings[0]
    except InputError as error:
        raise AssertionError(error) from error
    assert finding.cause in (case["cause"], *case["also_ok"])
    assert all(words in finding.fix for words in case.get("fix_has", ()))
    assert not any(words in finding.fix for words in case.get("fix_lacks", ()))


@pytest.mark.parametrize("name", [f"{server}-{n + 1:02}" for server in EXACT for n in range(EXACT[server])])
def test_the_labelled_cause_itself_comes_first(cases, name):
    case = yaml.safe_load((cases / name / "case.yaml").read_text())
    assert analyze([cases / name / file for file in case["inputs"]]).findings[0].cause == case["cause"]


@pytest.mark.parametrize("name", checks(*([name] for name in CLIFFS)))
def test_each_level_predicts_the_cliff_within_a_fifth(name):
    cliff = cliff_of(Store(RECORDINGS / Path(name).parent), Path(name).name)
    assert list(cliff.predicted.values()) == [pytest.approx(cliff.measured, rel=0.2)] * len(cliff.predicted)


def test_each_known_miss_is_a_check():
    keys = {":".join(parts) for parts in recorded_checks()} | {*INCIDENTS, *CLIFFS}
    assert {key for key in KNOWN_MISSES if INCIDENTS or not key.startswith(SETS)} <= keys


@pytest.mark.parametrize("name", [name for name in RECORDED if not recording_of(name).case.is_healthy])
def test_a_recorded_fault_has_a_change_that_cures_it(name):
    recording = recording_of(name)
    assert any(attempt.helps(recording.figures) for attempt in recording.attempts)


def test_a_seed_gives_the_same_cases_and_another_gives_others():
    cases = [*draw_cases(0), *draw_fleets(0), *draw_conversations(7)]
    assert {case.name: case for case in cases} == {
        Path(name).name: recording_of(name).case for name in EVERY if name.startswith("cpu/")
    }
    assert sum(case.is_healthy for case in cases) >= 10 and sum(not case.is_healthy for case in cases) >= 30
    others = [*draw_cases(1), *draw_fleets(1), *draw_conversations(1)]
    assert all(one != other for one, other in zip(cases, others, strict=True))
