"""The manual's links lead somewhere, and its examples work."""

import contextlib
import io
import re
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest
import typer

from batchscope.cli.main import app
from batchscope.records.server_log import Sample
from tests.support.fleets import START_S, Pod, log_lines, series_of, write_reply
from tests.support.in_process import diagnose, diagnose_json, on_virtual_clock, serve
from tests.support.prometheus import Prometheus
from tests.support.servers import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs" / "guide.md"
SERVER, PROMETHEUS = "http://127.0.0.1:8000", "http://prometheus:9090"
STARVED = ("--device", "sim", "--max-kv-tokens", "2560")

# By some words of theirs, with the reason.
ONLY_PARSED = {
    "calibrate --device cuda": "it needs a GPU",
    "--launch 'vllm serve": "it needs vLLM, and a GPU for that",
}
# What each of a page's other examples prints or writes, in order. The guide has its own test.
PRINTED = {
    "compare.md": ["fixed", "better", "better"],
    "engine.md": ["quant=fp8,max-batch-size=64"],
    "fleets.md": ["kv_pool_exhausted on a-0"] * 3,
    "inputs.md": ["--max-kv-tokens", "kv_pool_exhausted", "from settings alone"],
    "plan.md": ["<title>"],
    "reports.md": ["kv_pool_exhausted", "send_delay_ms", "kv_pool_exhausted"],
    "sweep.md": ["iterations seen at concurrency 16", "met good req/s", "night", "night"],
    "tune.md": ["max_batch_size: 64"],
    "workloads.md": ["lognormal:512,400 tokens in", "2 of 2 requests"],
}


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert page.name in PAGES[0].read_text() or page == PAGES[0]
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{name}#{anchor}"


def test_the_pages_that_other_files_name_exist():
    folders = "analysis batchscope benchmarks engine loadgen monitoring notebooks scenarios".split()  # noqa: SIM905
    files = [ROOT / "CHANGELOG.md", *(file for name in folders for file in (ROOT / name).rglob("*"))]
    texts = [file.read_text() for file in files if file.suffix in (".py", ".md", ".yaml", ".yml", ".ipynb")]
    named = set(re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", "\n".join(texts)))
    assert named
    for name, anchor in named:
        assert (ROOT / name).exists() and anchor in {"", *anchors_of(ROOT / name)}, f"{name}#{anchor}"


def blocks_in(text, language=r"\w*"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", text)


def commands_in(text):
    code = "".join(blocks_in(text)).replace("\\\n", " ")
    return re.findall(r"(?m)(?:^|&& |\| )diagnose ([a-z].*)", code)


def is_only_parsed(line):
    return any(words in line for words in ONLY_PARSED)


def examples_of(page):
    """The commands that can run here, and the Python."""
    text = page.read_text()
    return [line for line in commands_in(text) if not is_only_parsed(line)], blocks_in(text, "python")


def at(url, example):
    """No example may reach any address but the test's own."""
    example = example.replace(SERVER, "{url}").replace(PROMETHEUS, "{url}")
    assert "://" not in example and (url or "{url}" not in example), example
    return example.replace("{url}", url)


def run(lines, folder, url="", status=0):
    """All that they print, on one line."""
    done = [diagnose(*shlex.split(at(url, line), comments=True), cwd=folder) for line in lines]
    assert [each.returncode for each in done] == [status] * len(done), [each.stderr for each in done]
    return " ".join(" ".join(each.stdout for each in done).split())


def written_by(line, folder):
    return "".join((folder / name).read_text() for name in re.findall(r"--out (\w+\.\w+)", line))


def run_python(code, folder, url):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as stdout:
        exec(at(url, code), {})
    return stdout.getvalue()


def fleet(hours=1):
    """Until now. One replica's pool is full in the first hour."""
    pods = [Pod(name, points=240 * hours, labels={"namespace": "prod"}) for name in ("a-0", "a-1")]
    pods[0].during(80, 200, running=12, waiting=40, kv=0.99)
    for pod in pods:
        pod.times_s += int(time.time()) - 3600 * hours - START_S
    return pods


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Those that the examples name: of a starved server and the same one fixed, and of fleets."""
    folder = tmp_path_factory.mktemp("examples")
    load = ("--concurrency", "1,32", "--isl", 256, "--osl", 32)
    with on_virtual_clock():
        diagnose_json("sweep", *STARVED, *load, "--out", folder / "before")
        diagnose_json("sweep", *STARVED[:2], *load, "--out", folder / "after")
    shutil.copy(folder / "before" / "iterations.jsonl", folder / "server.log")
    (folder / "launch.sh").write_text(shlex.join(["diagnose", "serve", *STARVED]))
    logs = {"pods": fleet(), "before": [Pod("a").during(0, slowdown=2)], "after": [Pod("a")]}
    for name, pods in logs.items():
        lines = (f"[pod/{pod}/vllm] {line}\n" for pod, _, line in log_lines(*pods))
        (folder / f"{name}.log").write_text("".join(lines))
    with (folder / "incident.json").open("w") as stream:
        write_reply(series_of(*fleet(), buckets=False), stream)
    return folder


@contextlib.contextmanager
def what_it_calls(examples, folder):
    """Gives the URL."""
    if any(PROMETHEUS in example for example in examples):
        with serving(*Prometheus(*fleet(hours=2)).routes) as url:
            yield url
    else:
        with on_virtual_clock(), serve(*STARVED, "--iteration-log", folder / "server.log") as server:
            yield server.url


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != GUIDE and any(examples_of(page))], ids=lambda page: page.name
)
def test_examples(page, files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    (tmp_path / "mine.yaml").write_text("".join(blocks_in(page.read_text(), "yaml")))
    commands, programs = examples_of(page)
    with what_it_calls(commands + programs, tmp_path) as url, (files / "server.log").open() as paste:
        monkeypatch.setattr(sys, "stdin", paste)
        printed = [run([line], tmp_path, url) + written_by(line, tmp_path) for line in commands]
        printed += [run_python(code, tmp_path, url) for code in programs]
    for words, output in zip(PRINTED[page.name], printed, strict=True):
        assert words in output


@pytest.mark.parametrize("words", ONLY_PARSED)
def test_a_command_that_cannot_run_here_is_accepted(words):
    (line,) = (line for page in PAGES for line in commands_in(page.read_text()) if words in line)
    name, *arguments = shlex.split(line, comments=True)
    assert not typer.main.get_command(app).commands[name].make_context(name, arguments).args


def test_the_example_of_a_card_can_be_planned_for(tmp_path):
    (cards,) = blocks_in((ROOT / "docs" / "plan.md").read_text(), "yaml")
    (tmp_path / "cards.yaml").write_text(cards)
    plan = diagnose_json("plan", "--model", "Llama-3.1-8B", "--gpu", "cards.yaml", cwd=tmp_path)
    assert plan["deployment"]["gpu"] == "h100-pcie"


def test_every_key_of_a_sample_is_documented():
    section = (ROOT / "docs" / "formats.md").read_text().split("## A server's sample")[1].split("##")[0]
    assert set(re.findall(r"`(\w+)`", section)) == set(Sample.__struct_fields__)


def test_the_guides_commands_do_its_six_jobs(tmp_path):
    (start,), *jobs = map(commands_in, GUIDE.read_text().split("\n## "))
    find, prove, plan, agents, watch, gate = jobs
    faulty = shlex.split(start)[1:]
    assert not blocks_in(GUIDE.read_text(), "python")
    with on_virtual_clock():
        with serve(*faulty) as server:
            assert "remove --max-kv-tokens" in run(find, tmp_path, server.url)
        with serve(*faulty[:2]) as server:
            assert "better" in run(prove, tmp_path, server.url)
            assert "ceiling" in run(agents, tmp_path, server.url)
            run(gate, tmp_path, server.url)
    run([line.replace("candidate", "before") for line in gate[1:]], tmp_path, status=1)
    assert "vllm serve" in run(plan, tmp_path)
    with serving(*Prometheus(*fleet()).routes) as url:
        bounded = [line.replace("9477", "0 --duration 0.1") for line in watch]
        assert "kv_pool_exhausted on a-0" in run(bounded, tmp_path, url)
    assert (tmp_path / "monitoring" / "alerts.yml").exists()
