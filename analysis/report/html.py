"""A page as one HTML file that needs no network and runs no script."""

import base64
import functools
import re
from typing import TYPE_CHECKING, Any

import jinja2

from batchscope import __version__
from batchscope.analysis.report.blocks import Block, Page
from batchscope.analysis.report.terms import spelled_out
from batchscope.terminal import printable

if TYPE_CHECKING:
    from batchscope.analysis.report.figures.style import Chart

# A browser would end a line at the hyphens of a flag.
_UNBROKEN = re.compile(r"((?<!\S)\(?--?[a-z0-9]\S*)")
# And in a narrow column, anywhere in a name but between its words. The "s" of a unit is no word.
_BETWEEN_WORDS = re.compile(r"(?<=\w[=_/])(?![a-z]\b)")


def to_html(page: Page) -> str:
    return printable(_macros().document(page.title, spelled_out(page.blocks), __version__))


def to_fragment(blocks: list[Block]) -> str:
    """For a notebook's cell."""
    return printable(_macros().fragment(spelled_out(blocks)))


@functools.cache
def _macros() -> Any:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "data_uri": _data_uri,
        "pieces": _UNBROKEN.split,
        "parts": _BETWEEN_WORDS.split,
    }
    return environment.get_template("page.html").module


def _data_uri(chart: "Chart") -> str:
    """As an image, an SVG can run no script and its ids cannot clash with another's."""
    return "data:image/svg+xml;base64," + base64.b64encode(chart.encode("svg")).decode()
