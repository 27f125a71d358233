"""The report as rendered by Chromium."""

import shutil

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium_path is None:
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


def test_report_is_self_contained_and_responsive(browser, reported_run, markup_names):
    page = browser.new_page()
    report_url = (reported_run / "report.html").as_uri()
    request_urls, console_messages = [], []
    page.on("request", lambda request: request_urls.append(request.url))
    # A request that the content security policy blocks appears only as a console message.
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(report_url)

    assert [url for url in request_urls if not url.startswith("data:")] == [report_url]
    assert console_messages == []
    assert page.locator("script").count() == 0
    assert page.locator("img[src^='data:image/jpeg']").count() >= 6
    assert page.evaluate("[...document.images].filter(image => !image.naturalWidth).map(image => image.alt)") == []
    text = page.inner_text("body")
    assert [name for name in markup_names if name not in text] == []

    def get_first_image_boxes(viewport_width):
        page.set_viewport_size({"width": viewport_width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
        return [page.locator("img").nth(index).bounding_box() for index in range(2)]

    source_box, adapted_box = get_first_image_boxes(1280)
    assert source_box["y"] == adapted_box["y"] and source_box["x"] + source_box["width"] <= adapted_box["x"]
    source_box, adapted_box = get_first_image_boxes(320)
    assert source_box["y"] + source_box["height"] <= adapted_box["y"] and source_box["width"] > 240
