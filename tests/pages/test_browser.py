import shutil

import pytest

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert found, "Chromium is not on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture(scope="module")
def pages(cli, site, runs, tmp_path_factory):
    report = tmp_path_factory.mktemp("report") / "report.html"
    cli("report", *(runs / name for name in ("window", "bloom", "odd")), "--output", report)
    return {"index": site / "index.html", "board": site / "small-v1.html", "report": report}


@pytest.fixture
def visit(browser, pages, tmp_path):
    """Open a copy of a page that has no other file beside it. Afterwards, nothing else was asked for."""
    context, requests, complaints = browser.new_context(offline=True), [], []

    def open_page(name, width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 740})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))  # A blocked fetch shows here.
        page.on("pageerror", complaints.append)
        page.goto(shutil.copy(pages[name], tmp_path / "alone.html").as_uri())
        return page

    yield open_page
    context.close()
    assert requests == [(tmp_path / "alone.html").as_uri()]
    assert complaints == []


def test_a_click_sorts_best_first_then_back_with_absent_values_last(visit):
    table = visit("board").locator("#N8_L4_V16")

    def order(column):
        table.get_by_role("button", name=column).click()
        return table.locator("tbody th").all_inner_texts()

    assert order("recall_exact") == ["exact", "window", "bloom", "odd"]
    assert order("recall_exact") == ["window", "exact", "bloom", "odd"]
    assert table.locator("[aria-sort]").get_attribute("aria-sort") == "ascending"
    assert order("acc9")[2:] == ["window", "odd"]
    assert order("Entry") == ["bloom", "exact", "odd", "window"]


def test_a_name_in_the_legend_picks_out_its_curves(visit):
    figure = visit("board").locator("#over-n")
    button = figure.get_by_role("button", name="window")
    button.click()
    bright = figure.locator(".panel [data-series]:not(.dim)").evaluate_all(
        "all => all.map(g => g.dataset.series)"
    )
    assert set(bright) == {button.get_attribute("data-series")}
    button.click()
    assert figure.locator(".dim").count() == 0


@pytest.mark.parametrize("name", ["board", "report"])
def test_names_and_notes_are_shown_as_they_were_written(visit, name, hostile):
    page = visit(name)
    assert all(text in page.inner_text("main") for text in hostile)
    assert page.title() != "run"
    assert page.locator("script").count() == 1


@pytest.mark.parametrize("name", ["index", "board", "report"])
def test_a_phone_needs_no_zoom_and_only_tables_scroll_sideways(visit, name):
    page = visit(name, width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    overflows = page.locator(".panel, .scroll:has(.prose)").evaluate_all(
        "all => all.map(e => e.scrollWidth - e.clientWidth)"
    )
    assert set(overflows) == {0}
    sizes = """all => all.map(e =>
        parseFloat(getComputedStyle(e).fontSize) * (e.ownerSVGElement?.getScreenCTM().a ?? 1))"""
    assert min(page.locator("p, td, th, figcaption, .interval, .panel text").evaluate_all(sizes)) >= 10
    # The names stay in view as a table scrolls, and must leave room for the numbers.
    names = page.locator(".numbers tbody th").evaluate_all("all => all.map(e => e.offsetWidth)")
    assert max(names, default=0) < 180
