from pathlib import Path

import pytest

from batchscope.cli.flags import ENGINE_FLAGS
from batchscope.cli.load_flags import LOAD_FLAGS
from batchscope.errors import InputError
from batchscope.records.settings import EngineSettings, LoadSettings
from batchscope.workflows.scenario import settle


def read(tmp_path, text, load=None, engine=None, encoding="utf-8"):
    (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    return settle(tmp_path / "s.yaml", load or {}, engine or {})


def test_flags_override_the_file_and_leave_the_rest(tmp_path):
    text = "load: {isl: 10, osl: 20, duration: 5}\nengine: {max_kv_tokens: 2560, chunked_prefill: false}"
    scenario = read(tmp_path, text, {"osl": 30}, {"max_kv_tokens": 0})
    assert (scenario.load.isl, scenario.load.osl, scenario.load.duration_s) == (10, 30, 5)
    assert scenario.engine == EngineSettings(chunked_prefill=False)


def test_with_a_url_the_model_flag_names_the_servers_model():
    scenario = settle(None, {"url": "localhost"}, {"model": "theirs"})
    assert (scenario.load.model, scenario.engine.model) == ("theirs", None)


@pytest.mark.parametrize(
    ("typed", "levels"), [("[1, 50]", (1, 50)), ("1,50", (1, 50)), ("1, 50", (1, 50)), ("8", (8,))]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_concurrency_as_people_type_it(tmp_path, typed, levels, encoding):
    assert (
        read(tmp_path, f"load:\r\n  concurrency: {typed}\r\nengine:\r\n", encoding=encoding).load.concurrency
        == levels
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("engine: {max_kv_token: 1}", r"Unknown key engine\.max_kv_token\. Did you mean max_kv_tokens\?"),
        ("zzz: 1", "The keys here are description, load, engine"),
        ("engine: {policy: fifo}", "'fifo' is not one of guaranteed_no_evict"),
        ("load: {isl: -1}", r"load\.isl: Expected int >= 1"),
        ("load: {isl: 1, isl: 2}", "'isl' is set twice"),
        ("load: {concurrency: '1,000'}", "Bad concurrency"),
        ("load: [", "not valid YAML"),
        ("load: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "Expected object"),
    ],
)
def test_a_bad_scenario_names_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"(?s)s\.yaml.*{message}"):
        read(tmp_path, text)


def test_every_setting_has_a_flag():
    assert tuple(ENGINE_FLAGS) == EngineSettings.__struct_fields__
    assert {*LOAD_FLAGS, "model"} == set(LoadSettings.__struct_encode_fields__)


def test_levels_given_as_flags_replace_the_files_of_any_kind(tmp_path):
    load = read(
        tmp_path, "load: {concurrency: 8, header: {A: b}}", {"rate": "0.5,2", "header": ["C: d"]}
    ).load
    assert (load.concurrency, load.rate, load.header) == (None, (0.5, 2), ("A: b", "C: d"))


def test_the_shipped_scenarios_are_valid():
    paths = list((Path(__file__).parents[2] / "scenarios").rglob("*.yaml"))
    assert len(paths) > 15
    assert all(settle(path, {}, {}).description for path in paths)
