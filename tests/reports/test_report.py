"""diagnose report: what its pages hold, and what it refuses."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from markdown_it import MarkdownIt
from msgspec import structs

import batchscope
from batchscope.analysis.report.markdown import escape
from batchscope.analysis.report.plain_words import what_is_wrong, what_it_gives
from batchscope.errors import InputError
from batchscope.records.finding import Cause, Confidence, Prediction, Range
from tests.reports.conftest import HOSTILE, edit_lines
from tests.reports.support import run
from tests.support import lines
from tests.support.in_process import serve

EVERY_FIGURE = ["throughput", "latency", "speed", "activity", "waterfall", "tuning"]
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def vllm_log(name="server.log"):
    Path(name).write_text("\n".join(lines.vllm_run(*[(32, 60, 10)] * 6)) + "\n")
    return name


def test_the_verdict_comes_before_every_figure(starved, tuned):
    result = json.loads(run("report", starved, tuned, "--json"))
    assert (result["report"], result["figures"], result["simulated"]) == ("report.html", EVERY_FIGURE, True)
    page = Path("report.html").read_text()
    order = [
        "is simulated",
        "cache, which holds each request&#39;s tokens, is too small",
        "What to change",
        "What it will give",
        "kv_pool_exhausted",
        "Evidence",
        "Predicted gain",
        "Will not help",
        "Recommended",
    ]
    places = [page.index(words) for words in [*order, *(f'<img id="{name}"' for name in EVERY_FIGURE)]]
    assert places == sorted(places)
    assert "left out" not in page


def test_markdown_opens_with_what_is_wrong_what_to_change_and_what_it_gives(starved):
    gain = batchscope.load(starved).findings[0].predicted_gain
    _, simulated, wrong, seen, change, gives, *_ = filter(
        None, run("report", starved, "--out", "-").split("\n")
    )
    assert "simulated" in simulated
    assert wrong.startswith("## The key-value (KV) cache") and wrong.endswith("is too small")
    assert seen.startswith("- **What was seen:** 4 of 16 requests")
    assert change.startswith("- **What to change:** remove --max-kv-tokens")
    assert f"give:** by the estimate, about {gain.throughput_ratio.best:.1f} times the throughput" in gives


def test_every_cause_has_plain_words_and_a_guess_is_called_one(starved):
    (finding, *_) = batchscope.load(starved).findings
    for cause in Cause:
        told = what_is_wrong(structs.replace(finding, cause=cause, confidence=Confidence.POSSIBLE))
        assert told.startswith("It may be that") == (cause is not Cause.UNDETERMINED)
        assert "_" not in told


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        ({"throughput_ratio": Range(0.9, 1.2, 1.02)}, "little or nothing, by the estimate"),
        ({"throughput_ratio": Range(5, 21)}, "by the estimate, about 13 times the throughput"),
        (
            {"throughput_ratio": Range(1.5, 2.3, 1.89), "ttft_ratio": Range(3, 11, 5.42)},
            "by the estimate, about 1.9 times the throughput and 5.4 times the waiting for the first token",
        ),
        (
            {"throughput_ratio": Range(1, 1, 1), "latency_ratio": Range(0.001, 0.01, 0.002)},
            "by the estimate, 99% less waiting for a whole reply",
        ),
        (
            {"throughput_ratio": Range(0.8, 1.3, 1), "stall_ms": Range(93, 170, 130)},
            "by the estimate, pauses between tokens of at most about 130 ms",
        ),
        ({"missing": "the pool"}, "it cannot be predicted without the pool"),
    ],
)
def test_a_gain_in_plain_words(gain, words):
    assert what_it_gives(Prediction(summary="cannot be predicted without the pool", **gain)) == words


def test_each_abbreviation_is_spelled_out_where_it_first_appears(starved, fixed, tuned):
    plan = ("plan", "--model", "llama-3.1-8b", "--gpu", "h100")
    for command in (("report", fixed), ("report", tuned), ("compare", starved, fixed), plan):
        text = run(*command, "--out", "-")
        for term, words in (("KV", "key-value"), ("TTFT", "to first token"), ("ITL", "inter-token")):
            # A table takes in its first note.
            parts = re.findall(r"(?m)^(?:\|.*\n)+\n.*|^.+", text)
            first = next((part for part in parts if re.search(rf"\b{term}\b", part)), None)
            assert not first or words in first.lower(), (command, term)
            assert not first or not first.startswith(f"{term}:"), "it stands alone"
        assert "TTFT" in text


def test_a_scenarios_description_is_not_given_as_the_finding(fixed, copy_of):
    cured = copy_of(fixed, "cured")
    manifest = json.loads((cured / "run.json").read_text()) | {"description": "A leftover cap starves it"}
    (cured / "run.json").write_text(json.dumps(manifest))
    findings, settings = run("report", cured, "--out", "-").split("## Settings and sources")
    assert "leftover" not in findings + run("compare", fixed, cured) + batchscope.load(cured)._repr_html_()
    assert """**Scenario's title:** "A leftover cap starves it\"""" in settings


def test_one_replicas_setting_is_not_given_as_the_fleets():
    for name, cap in (("a.log", 64), ("b.log", 4)):
        launch = f"INFO 01-01 00:00:00 [utils.py:1] non-default args: {{'max_num_seqs': {cap}}}"
        Path(name).write_text("\n".join([launch, *lines.vllm_run(*[(4, 9, 10)] * 6)]) + "\n")
    settings = run("report", "a.log", "b.log", "--out", "-").partition("## Settings and sources")[2]
    assert "max_batch_size: differs by replica" in settings
    assert "replicas: 2" in settings


def test_a_figure_without_data_is_left_out_and_the_page_says_how_to_get_it():
    assert json.loads(run("report", vllm_log(), "--out", "a/b.md", "--json"))["figures"] == ["activity"]
    shown, missing = Path("a/b.md").read_text().split("## Figures left out")
    assert re.findall(r"\]\((.*)\)", shown) == ["b_figures/activity.png"]
    assert Path("a/b_figures/activity.png").read_bytes().startswith(b"\x89PNG")
    assert all(words in missing for words in ("waterfall", "diagnose sweep --url", "diagnose tune"))


def test_a_tune_alone_and_the_oldest_run_format_have_reports(tuned):
    text = run("report", tuned, "--out", "-")
    assert text.index("Recommended (simulated): max_num_tokens 2,048") < text.index(
        "--max-num-batched-tokens 2048"
    )
    old = json.loads(run("report", Path(__file__).parents[1] / "data/run-v1", "--json"))
    assert old["figures"] == EVERY_FIGURE[:-1]


@pytest.mark.parametrize("load", [{}, {"concurrency": None}])
@pytest.mark.parametrize("failure", [None, "cut_stream"])
def test_a_sweep_that_ended_early_is_not_taken_for_a_whole_one(fixed, copy_of, load, failure):
    cut = copy_of(fixed, "cut", load=load)
    (cut / "levels.jsonl").write_text((cut / "levels.jsonl").read_text().splitlines()[0] + "\n")
    edit_lines(cut / "requests.jsonl", lambda x: x["level"] and x | {"failure": failure})
    findings = batchscope.load(cut).findings
    words = "stopped serving at the start of level 2" if failure else "(unfinished sweep)"
    assert words in findings[0].summary
    assert not failure or "healthy" not in [each.cause for each in findings]
    assert "sweep" not in batchscope.load(fixed).findings[0].summary


def test_a_notebook_is_executed_and_finds_its_run_by_a_relative_path(hostile):
    run("report", hostile, "--out", "pages/report.ipynb")
    notebook = nbformat.read("pages/report.ipynb", 4)
    nbformat.validate(notebook)
    assert "kv_pool_exhausted" in notebook.cells[0].source
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert code[0].source.splitlines()[2:] == [f"run = batchscope.analyze({'../' + hostile.name!a})"]
    assert sum("image/png" in output.get("data", {}) for cell in code for output in cell.outputs) == 5
    for cell in notebook.cells:
        assert_only_our_markup(cell.source if cell.cell_type == "markdown" else "")
        assert "<script" not in json.dumps(cell.get("outputs"))
    with pytest.raises(InputError, match="may hold your own work"):
        run("report", hostile, "--out", "pages/report.ipynb")


def assert_only_our_markup(text):
    tokens = MARKDOWN.parse(text)
    inline = [child for token in tokens for child in token.children or []]
    assert not {token.type for token in tokens + inline} & {
        "html_block",
        "html_inline",
        "link_open",
        "image",
        "em_open",
    }
    prose = " ".join(child.content for child in inline if child.type == "text")
    assert not re.search(r"[$@\x1b\u202e]|#\d|://|:smile:", prose)
    assert all(token.tag != "h1" for token in tokens[3:])


def test_hostile_text_stays_text_in_markdown_and_on_the_terminal(hostile, fixed):
    for text in (run("report", hostile, "--out", "-"), run("compare", fixed, hostile, "--out", "-")):
        assert_only_our_markup(text)
        assert "&lt;script&gt;document.title" in MARKDOWN.render(text)
    loaded = batchscope.load(hostile)
    for text in (run("compare", fixed, hostile), str(loaded), repr(loaded), str(loaded.findings[0])):
        assert not re.search("[\x1b\u202e]|^# e", text, re.MULTILINE)
    for shown in (loaded, loaded.findings, batchscope.compare(fixed, loaded)):
        assert not re.search("<script|<img|<b>", shown._repr_html_())


@pytest.mark.parametrize(
    "text",
    [
        *HOSTILE.replace("\x1b", "").replace("\u202e", "").split(),
        *(
            "1. x",
            "- x",
            "> x",
            "---",
            "===",
            "a|b",
            "a\\|b",
            "|",
            "`",
            "``a`",
            "`a b`,",
            "a\\",
            "_a_",
            "~~a~~",
        ),
        *("&amp;", "www.e.test", "[a]: b", "<!--", "![a](b)", "(x).", "a_b 模型 -5%", "```"),
    ],
)
def test_markdown_shows_exactly_what_it_was_given(text):
    for source in (escape(text), f"| {escape(text, starts_line=False)} |\n| --- |"):
        tokens = MARKDOWN.parse(source)
        assert tokens[0].type == ("table_open" if source.endswith("|") else "paragraph_open")
        (inline,) = (token for token in tokens if token.type == "inline")
        assert {child.type for child in inline.children} <= {"text", "code_inline"}
        assert "".join(child.content for child in inline.children) == text


def test_prompts_keys_and_headers_stay_out(monkeypatch, virtual_clock):
    monkeypatch.setenv("BATCHSCOPE_API_KEY", "SECRET-key")
    Path("prompts.jsonl").write_text('{"prompt": "SECRET prompt"}\n')
    Path("launch.sh").write_text("HF_TOKEN=SECRET vllm serve org/model --api-key SECRET --max-num-seqs 32\n")
    with serve("--device", "sim") as server:
        folder = batchscope.sweep(
            url=server.url,
            api_key_env="BATCHSCOPE_API_KEY",
            concurrency=2,
            dataset="prompts.jsonl",
            osl=4,
            header={"X-SECRET": "SECRET"},
            extra_body={"user": "SECRET"},
        ).folder
    for inputs in ([folder], [vllm_log(), "launch.sh"]):
        for form in ("html", "md", "csv", "perfetto"):
            assert "SECRET" not in run("report", *inputs, "--out", "-", "--format", form)
    assert "SECRET" not in run("compare", folder, "launch.sh", "--json")


def test_a_launched_servers_last_words_stay_out(tuned, tmp_path):
    result = json.loads((tuned / "result.json").read_text())
    result["trials"][0] |= {"outcome": "failed", "error": "bad --api-key SECRET", "folder": "trial-64"}
    (tmp_path / "result.json").write_text(json.dumps(result))
    (tmp_path / "tune.json").write_bytes((tuned / "tune.json").read_bytes())
    text = run("report", tmp_path, "--out", "-")
    assert "SECRET" not in text
    assert "see trial-64" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("server.log --out a.pdf", "ends in one of .html, .ipynb"),
        ("server.log --out .", "ends in one of"),
        ("server.log --out server.log --format md", "one of the inputs"),
        (". --out table.csv", "one of the inputs"),
        ("server.log --out server.log/a.html", "Cannot write"),
        ("server.log --table requests", "has no requests .* It has samples"),
        ("server.log --table rows", "no table 'rows'"),
        ("server.log --table samples --out a.html", "only for CSV"),
        ("server.log --out - --json", "both write to stdout"),
        ("- --out a.ipynb", "must be files"),
        ("table.csv --out a.json", "lines have times"),
        ("absent.log", "Cannot read absent.log"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_no_file(arguments, message):
    vllm_log()
    Path("table.csv").write_text("concurrency,tokens/s\n1,70\n50,190\n100,191\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(InputError, match=message):
        run("report", *arguments.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_stored_run_is_not_written_over(starved):
    with pytest.raises(InputError, match="part of a stored run"):
        run("report", starved, "--out", starved / "run.json")
