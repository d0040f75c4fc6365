"""The HTML pages, in headless Chromium."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.reports.support import run
from tests.support.browser import chromium

LAPTOP, PHONE = 1280, 360
LEAST_FONT_PX = 9.5
FIRST_SCREEN_PX = 660  # of a phone, less the browser's bars


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def open_page(browser, name, width):
    """Also gives all that the page fetched or complained of."""
    page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: events.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, events.append)
    page.goto(url := Path(name).resolve().as_uri())
    return page, [each for each in events if each != url and not str(each).startswith("data:")]


def test_pages_read_well_offline_on_a_laptop_and_a_phone(browser, starved, fixed, tuned):
    run("report", starved, tuned, "--out", "report.html")
    run("compare", starved, fixed, "--out", "compare.html")
    for name, count in (("report.html", 6), ("compare.html", 2)):
        for width, columns in ((LAPTOP, 2), (PHONE, 1)):
            page, events = open_page(browser, name, width)
            assert events == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            answer = page.locator(".card dd" if name == "compare.html" else ".card dl").first.bounding_box()
            assert answer["y"] + answer["height"] * (name == "report.html") < FIRST_SCREEN_PX
            images = page.eval_on_selector_all(
                "img", "all => all.map(x => [x.x, x.width, x.naturalWidth, x.alt])"
            )
            assert len(images) == count
            assert len({left for left, *_ in images}) == columns
            for _, shown, natural, alt in images:
                assert natural and alt
                assert 9.5 * 96 / 72 * shown / natural >= LEAST_FONT_PX  # a legend's 9.5 points
        for theme, is_dark in (("light", False), ("dark", True)):
            page.emulate_media(color_scheme=theme)
            for part in (page.locator(".card").first, page.locator("img").first):
                grey = np.array(Image.open(io.BytesIO(part.screenshot())).convert("L"))
                ground, title = np.median(grey), grey[:50, 20:]
                assert (ground < 50) == is_dark
                assert np.abs(title - ground).max() > 150


@pytest.mark.parametrize("names", [(), ("--names", f"{'long_' * 8}a,{'long_' * 8}b")], ids=["own", "long"])
def test_a_comparisons_names_fit_a_phone(browser, starved, fixed, names):
    run("compare", starved, fixed, *names, "--out", "compare.html")
    page, _ = open_page(browser, "compare.html", PHONE)
    settings, changes = page.locator(".scrolls").all()
    assert settings.evaluate("table => table.scrollWidth <= table.clientWidth")
    assert max(map(len, changes.locator("th").all_inner_texts())) < 10
    baseline = settings.locator("th").nth(1).inner_text()
    assert page.inner_text(".card").count(baseline) == 1


def test_verdicts_have_colours_and_a_run_that_is_named_like_one_has_none(browser, starved, fixed):
    run("compare", fixed, starved, "--names", "better,worse", "--out", "compare.html")
    page, _ = open_page(browser, "compare.html", PHONE)
    tinted = page.eval_on_selector_all(
        "tr > :not(:first-child)",
        "all => all.map(x => [x.cellIndex, x.textContent, getComputedStyle(x).backgroundColor])"
        ".filter(x => x[2] != 'rgba(0, 0, 0, 0)')",
    )
    assert {(column, text) for column, text, _ in tinted} == {(3, "better"), (3, "worse")}
    assert len({colour for *_, colour in tinted}) == 2


def test_a_unit_stays_whole_on_a_phone(browser, starved):
    run("report", starved, "--out", "report.html")
    page, _ = open_page(browser, "report.html", PHONE)
    assert page.locator("th", has_text="output tokens/s").inner_html() == "output tokens/s"


def test_hostile_text_is_shown_and_not_run(browser, hostile, fixed):
    run("report", hostile, "--out", "report.html")
    run("compare", fixed, hostile, "--out", "compare.html")
    for name in ("report.html", "compare.html"):
        page, events = open_page(browser, name, PHONE)
        assert events == []
        assert page.locator("script, b, a, img:not([src^='data:'])").count() == 0
        assert "<script>document.title='owned'</script>" in page.inner_text("body")
        assert "<b>'run\"" in page.title()
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE
