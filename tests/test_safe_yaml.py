"""Scenarios, profiles and model configs that are hostile, damaged, or saved on Windows."""

import itertools
from pathlib import Path

import msgspec
import pytest

from batchscope.engine.models.checkpoint import find_source
from batchscope.engine.models.config_json import parse_config
from batchscope.errors import InputError
from batchscope.records.settings import Scenario
from batchscope.workflows.scenario import settle
from tests.support.mutations import mutate, rngs

SCENARIO = """description: Caf\u00e9
load:
  concurrency: 1,50
  slo: {ttft: 500ms}
  extra_body:
    a: &shared {top_k: 3}
    b: {<<: *shared, n: 1}
engine:
  max_batch_size: 16
"""


def bomb(form):
    return "a0: &a0 {k: x}\n" + "".join(f"a{n + 1}: &a{n + 1} {form % (f'*a{n}, ' * 9)}\n" for n in range(12))


@pytest.fixture
def scenario(tmp_path):
    def read(data):
        (tmp_path / "s.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
        return settle(tmp_path / "s.yaml", {}, {})

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_scenario_saved_on_windows_is_read_with_its_aliases(scenario, encoding):
    found = scenario(SCENARIO.replace("\n", "\r\n").encode(encoding))
    assert (found.description, found.load.concurrency, found.engine.max_batch_size) == (
        "Caf\u00e9",
        (1, 50),
        16,
    )
    assert found.load.extra_body["b"] == {"top_k": 3, "n": 1}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (bomb("[%s]"), "s.yaml:6: its aliases add over 256 KiB"),
        (bomb("{<<: [%s]}"), "s.yaml:6: its aliases add over 256 KiB"),
        (f"a: &a {'x' * 9000}\nb: [{'*a, ' * 40}]", "s.yaml:2: its aliases add over 256 KiB"),
        ("load: &a {extra_body: *a}", "s.yaml:1: an alias stands inside what it names"),
        ("[" * 70, "nested over 64 deep"),
        (f"a: &a {'[' * 40}{']' * 40}\nb: {'[' * 40}*a{']' * 40}", "s.yaml:2: it is nested over 64 deep"),
        ("description: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("description: !!timestamp x", "s.yaml:1 is not valid YAML: this is not a valid timestamp"),
        ("load: {stream: !!bool x}", "not a valid bool"),
        ('load: {dataset: "a\\0"}', "an escape stands for no character"),
        ('description: "\\ud800"', "an escape stands for no character"),
        ('description: "\\UFFFFFFFF"', "out of range"),
        ("load: {isl: 128:9}", "Bad value for --isl: '128:9'"),
        ("load: {concurrency: 0x" + "f" * 5000 + "}", "Bad concurrency"),
        ("load:\n\tisl: 8", "s.yaml:2 .* Indent with spaces"),
        ("load:\n\xa0\xa0isl: 8", "no-break spaces"),
    ],
    ids=itertools.count(),
)
def test_hostile_or_mistyped_yaml_is_refused_with_its_cause(scenario, text, words):
    with pytest.raises(InputError, match=words):
        scenario(text)


def test_an_endless_scenario_is_refused():
    with pytest.raises(InputError, match="/dev/zero is over 256 KiB, the limit for YAML"):
        settle(Path("/dev/zero"), {}, {})


def test_a_damaged_scenario_is_refused_or_can_be_stored_and_read_back(scenario):
    kept = 0
    for rng in rngs(200):
        try:
            found = scenario(mutate(SCENARIO.encode(), rng))
        except InputError:
            continue
        assert msgspec.json.decode(msgspec.json.encode(found), type=Scenario).engine == found.engine
        kept += 1
    assert kept > 10


@pytest.mark.parametrize(
    "change",
    [
        {"rms_norm_eps": float("nan")},
        {"rope_parameters": {"rope_theta": 0}},
        {"rope_parameters": {"rope_type": "linear", "factor": -1}},
        {"num_key_value_heads": 5},
        {"hidden_act": "silu", "rope_parameters": {"\ud800": 1, "factor": "x"}},
    ],
)
def test_a_model_config_that_would_compute_nonsense_is_refused(change):
    with pytest.raises(InputError, match=r"config\.json of m is not usable"):
        parse_config(find_source("llama-3.1-8b").data | change, "m")
