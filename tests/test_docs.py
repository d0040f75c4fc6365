"""The manual's links lead somewhere, its commands are ones that `diagnose` takes, and the guide's work."""

import re
import shlex
import time
from pathlib import Path

import pytest
import typer

from batchscope.cli.main import app
from batchscope.records.server_log import Sample
from tests.support.fleets import START_S, Pod
from tests.support.in_process import diagnose, on_virtual_clock, serve
from tests.support.prometheus import Prometheus
from tests.support.servers import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert page.name in PAGES[0].read_text() or page == PAGES[0]
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{name}#{anchor}"


def commands_in(text):
    return re.findall(r"(?m)^diagnose ([a-z].*)", text.replace("\\\n", " "))


def test_commands():
    commands = typer.main.get_command(app).commands
    lines = commands_in("\n".join(page.read_text() for page in PAGES))
    assert len(lines) > 40
    for line in lines:
        name, *arguments = shlex.split(line.partition("&&")[0], comments=True)
        commands[name].make_context(name, arguments)


def test_every_key_of_a_sample_is_documented():
    section = (ROOT / "docs" / "formats.md").read_text().split("## A server's sample")[1].split("##")[0]
    assert set(re.findall(r"`(\w+)`", section)) == set(Sample.__struct_fields__)


def test_the_guides_commands_do_its_six_jobs(tmp_path):
    start, *jobs = map(commands_in, (ROOT / "docs" / "guide.md").read_text().split("\n## "))
    find, prove, plan, agents, watch, gate = jobs
    faulty = shlex.split(start[0])[1:]

    def run(lines, url="", status=0):
        done = [diagnose(*shlex.split(re.sub(r"http://\S+", url, line)), cwd=tmp_path) for line in lines]
        assert [each.returncode for each in done] == [status] * len(done), [each.stderr for each in done]
        return " ".join(" ".join(each.stdout for each in done).split())

    with on_virtual_clock():
        with serve(*faulty) as server:
            assert "remove --max-kv-tokens" in run(find, server.url)
        with serve(*faulty[:2]) as server:
            assert "better" in run(prove, server.url)
            assert "ceiling" in run(agents, server.url)
            run(gate, server.url)
    run([line.replace("candidate", "before") for line in gate[1:]], status=1)
    assert "vllm serve" in run(plan)
    pods = Pod("a-0").during(80, 120, running=12, waiting=40, kv=0.99), Pod("a-1")
    for pod in pods:
        pod.times_s += int(time.time()) - 3600 - START_S
    with serving(*Prometheus(*pods).routes) as url:
        bounded = [line.replace("9477", "0 --duration 0.1") for line in watch]
        assert "kv_pool_exhausted on a-0" in run(bounded, url)
    assert (tmp_path / "monitoring" / "alerts.yml").exists()
