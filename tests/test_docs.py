"""The manual's links lead somewhere, and its commands are ones that `diagnose` takes."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from batchscope.cli.main import app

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


def test_commands():
    commands = typer.main.get_command(app).commands
    text = "\n".join(page.read_text().replace("\\\n", " ") for page in PAGES)
    lines = re.findall(r"(?m)^diagnose ([a-z].*)", text)
    assert len(lines) > 40
    for line in lines:
        name, *arguments = shlex.split(line.partition("&&")[0], comments=True)
        commands[name].make_context(name, arguments)
