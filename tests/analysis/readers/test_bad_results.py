"""Load tools' result files that are saved another way, damaged, or not the ones to give."""

import gzip
import json
import shutil

import pytest

from batchscope.errors import InputError
from batchscope.workflows.analyze import analyze
from tests.support.reading import read
from tests.support.records import triton_line
from tests.support.results import (
    AIPERF_16,
    DATA,
    GUIDELLM,
    OTHER,
    SUMMARY,
    load,
    refusal,
    trtllm_report,
    vllm_run,
)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"```json\n{text}```\n".encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent=4).encode(),
        lambda text: json.dumps(json.loads(text) | {"padding": "x" * 3_000_000}).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "fenced", "gzip", "sorted", "long-line"],
)
@pytest.mark.parametrize(
    "path", [AIPERF_16, GUIDELLM / "sweep.json", DATA / "bench.json"], ids=lambda x: x.stem
)
def test_however_it_was_saved(tmp_path, path, encode):
    (tmp_path / "saved").write_bytes(encode(path.read_text()))
    saved, clean = analyze([tmp_path / "saved"]), analyze([path])
    assert [run.levels for run in saved.imported] == [run.levels for run in clean.imported]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (AIPERF_16.read_text()[:700], "AIPerf cannot be used: it is cut short"),
        ((GUIDELLM / "sweep.json").read_text()[:-40], "GuideLLM cannot be used: it is cut short"),
        (AIPERF_16.read_text().replace('"request_count":', "request_count:"), "damaged at line 7"),
        (AIPERF_16.read_text() + triton_line(), "other text follows it at line"),
        (vllm_run(4, duration=[1]), "at duration, expected float, got array"),
        (vllm_run(4, duration=-1), "at duration, expected float >= 0"),
        (vllm_run(4, duration=float("nan")), "duration is not a number"),
        (vllm_run(4, duration=0), "duration or its latencies are missing"),
        (vllm_run(4, completed=0, num_prompts=0), "no request had ended"),
        (vllm_run(4, total_output_tokens=0), "only text generation"),
        (trtllm_report(performance={}), "missing required field total_latency_ms"),
        ({"metadata": {"guidellm_version": "0.8.1"}, "benchmarks": []}, "it holds no benchmark"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(save, content, words):
    assert words in refusal(save("bad.json", content))


def leaves(value):
    """Each container with each of its keys."""
    keys = value if isinstance(value, dict) else range(min(1, len(value))) if isinstance(value, list) else ()
    for key in list(keys):
        yield value, key
        yield from leaves(value[key])


@pytest.mark.parametrize("odd", [0, 1e-300, 1e15, None])
def test_no_value_of_any_key_crashes(save, odd):
    guidellm = load(GUIDELLM / "sweep.json")
    del guidellm["benchmarks"][:-1]
    diagnosed = 0
    for report in (load(AIPERF_16), guidellm, vllm_run(16), trtllm_report()):
        for holder, key in leaves(report):
            if isinstance(kept := holder[key], int | float):
                holder[key] = odd
                try:
                    diagnosed += bool(analyze([save("odd.json", report)]).findings)
                except InputError as error:
                    assert "cannot be used" in str(error)
                holder[key] = kept
    assert diagnosed


def test_a_figure_that_is_nan_is_unknown(save):
    (level,) = analyze([save("run.json", vllm_run(4, p99_tpot_ms=float("nan")))]).levels
    assert (level.itl_ms.p50, level.itl_ms.p99) == (10, None)


def test_a_bad_run_leaves_the_others(save):
    analysis = analyze([save("runs.json", vllm_run(1), json.dumps(vllm_run(4))[:200], vllm_run(16))])
    assert [level.concurrency for level in analysis.levels] == [1, 16]
    assert "at line 2 cannot be used: it is cut short" in analysis.files[0].problems[0]


def test_every_request_failed():
    (finding,) = analyze([GUIDELLM / "failed.json"]).findings
    assert (finding.summary, "GuideLLM" in finding.fix) == ("8 of 8 requests failed at 4 clients", True)
    assert "all 8 of AIPerf's requests failed, most with status 500" in refusal(OTHER / "failed")


def test_several_measured_phases_are_read_from_their_own_files(save, tmp_path):
    report = load(AIPERF_16)
    report["input_config"]["phases"] = [
        {"name": "low", "concurrency": 1},
        {"name": "high", "concurrency": 16},
    ]
    assert "it sums 2 loads" in refusal(save(SUMMARY, report))
    save(f"phases/high/{SUMMARY}", report)
    assert [level.concurrency for level in analyze([tmp_path]).levels] == [16]


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        (AIPERF_16.with_suffix(".csv"), SUMMARY),
        (AIPERF_16.with_name("profile_export.jsonl"), SUMMARY),
        (AIPERF_16.with_name("profile_export_console.txt"), SUMMARY),
        (GUIDELLM / "concurrent.csv", "JSON report"),
        (GUIDELLM / "concurrent.html", "JSON report"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_by_product_alone_says_what_to_give(tmp_path, path, advice):
    assert advice in refusal(shutil.copy(path, tmp_path / "file"))


def test_a_log_pasted_under_aiperfs_tables_is_still_read():
    file = read(AIPERF_16.with_name("profile_export_console.txt").read_text(), triton_line())
    assert (len(file.logs), file.series) == (1, [])
