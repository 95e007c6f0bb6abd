"""The report as a browser shows it, from disk."""

import base64
import os
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from clawfleet.analysis.report.content import (
    Column,
    EpisodeDetail,
    Label,
    Listing,
    ListingEntry,
    Moment,
    Passage,
    ReportContent,
)
from clawfleet.analysis.report.writer import write_report_folder
from tests.analysis.report.browser import CHROMIUM, chromium
from tests.driver.support import logs_in

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def tab(markup_report):
    with chromium() as browser:
        page = browser.new_page(bypass_csp=True)  # escaping must hold without the policy's help
        page.set_default_timeout(120_000)
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or page.errors.append(request))
        yield page


@pytest.fixture
def page(tab):
    tab.goto("about:blank")
    tab.set_viewport_size({"width": 1280, "height": 900})
    tab.errors.clear()
    yield tab
    assert not tab.errors and tab.evaluate("typeof hit") == "undefined"


def view(page, markup_report, **state):
    key = logs_in(markup_report.runs / "a")[0].start.episode.key
    page.goto(f"{markup_report.index.with_name('episode.html').as_uri()}#{urlencode({'key': key, **state})}")
    page.wait_for_selector(".pane")


def column(page, number):
    return page.locator(f"#list tbody tr > :nth-child({number})")


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_models_name_stays_text_and_its_counts_lead_to_its_episodes(page, markup_report):
    page.goto(markup_report.index.as_uri())
    expect(page.locator("#count")).to_have_text("1–5 of 5")
    assert page.locator(".runs bdi").all_text_contents() == [markup_report.name, "m", "killed"]
    assert not page.locator("img, b, main script").count()

    health = page.locator(".card", has_text="What went wrong")
    heads = [text.strip() for text in health.locator("thead th").all_text_contents()]
    health.locator("tbody tr").first.locator("> *").nth(heads.index("Verifier overrides")).get_by_role("link").click()
    expect(column(page, 2)).to_have_text([markup_report.name])
    health.locator("td.alert a").click()
    expect(column(page, 2)).to_have_text(["killed"])
    expect(column(page, 3)).to_have_text(["unfinished"])
    assert fits_a_phone(page)
    column(page, 1).get_by_role("link").click()
    assert page.locator(".facts dd").last.text_content() == markup_report.text
    page.keyboard.press("End")
    expect(page.locator(".moment h3")).to_contain_text(f"Step {len(markup_report.killed.steps)}Not decided yet")


def test_a_models_replies_stay_text(page, markup_report):
    view(page, markup_report, run=markup_report.name)
    fields = dict(zip(*(page.locator(f".moment {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True))
    assert fields["Sees"] == fields["Reason"] == markup_report.text
    assert fields["Verifier, attempt 1"] == f"<b>{markup_report.text}"
    assert fields["Reasoning"] == "x" * 20_000 + "… (50 more characters are in the run's files)"
    expect(page.locator(".passage").first).to_contain_text("__proto__: {")
    expect(page.locator(".passage").first).to_contain_text("n: NaN")
    expect(page.locator(".moment h3")).to_contain_text("Turn<left><30>overridden")
    expect(page.locator(".passage.alert h4").first).to_have_text("Verifier replaced Walk<forward><fast>")
    assert page.locator("img, b, main script").count() == 1  # the ego image
    assert fits_a_phone(page)


def test_the_keyboard_steps_two_runs_through_their_images_and_places(page, markup_report):
    long = logs_in(markup_report.runs / "a")[0]
    short = next(log for log in logs_in(markup_report.runs / "b") if log.start.episode == long.start.episode)
    view(page, markup_report, run=markup_report.name)
    page.select_option("#with", "m")
    expect(page.locator(".pane")).to_have_count(2)
    for key, step in ("ArrowRight", 1), ("ArrowRight", 2), ("End", 6), ("ArrowLeft", 5), ("Shift+ArrowLeft", 0):
        page.keyboard.press(key)
        for pane, log in zip(page.locator(".pane").all(), (long, short), strict=True):
            seen = log.views[min(step, len(log.views) - 1)]
            assert base64.b64decode(pane.locator("img").get_attribute("src").partition(",")[2]) == seen.thumbnail
            place = pane.locator(".body").evaluate("g => ['e', 'f'].map(k => g.transform.baseVal[0].matrix[k])")
            assert place == pytest.approx(seen.root[::2], abs=0.01)
        assert page.get_by_text("has ended").count() == (step > 3)
    expect(page.locator("img").first).to_have_js_property("naturalWidth", 224)
    assert page.locator(".map .target").count() == 2 * len(long.start.spawn.targets)

    page.keyboard.press("End")
    page.wait_for_function("location.hash.includes('step=6')")
    page.reload()
    expect(page.locator("#position")).to_have_text("Step 6 / 6")
    expect(page.locator(".pane")).to_have_count(2)


def test_another_tasks_list_filters_sorts_and_pages_and_the_viewer_follows_it(page, tmp_path):
    def entry(n):
        detail = EpisodeDetail(
            moments=[Moment(title="Fall")], passages=[Passage("Plan", [("", f"plan {n}")])], unit="Frame"
        )
        values = {"Speed": ("slow", "fast")[n % 2], "Safe": n % 3 == 0, "Error": None if n == 1 else n / 4}
        return ListingEntry(run=0, key=f"scene{n}", values=values, detail=lambda: detail)

    columns = [Column("Speed", "choice", order=("slow", "fast")), Column("Safe", "flag"), Column("Error", "number", 2)]
    listing = Listing(columns, [*map(entry, range(60))], noun="Scene")
    page.goto(
        write_report_folder(
            ReportContent(task="T", runs=[Label("m", 0)], sections=[], listing=listing), tmp_path
        ).as_uri()
    )
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#count")).to_have_text("26–50 of 60")
    page.get_by_label("Speed").select_option("fast")
    page.get_by_label("Search").fill("E1")
    page.get_by_role("button", name="Error").click()
    expect(column(page, 4)).to_have_text(["2.75", "3.25", "3.75", "4.25", "4.75", ""])
    page.get_by_role("button", name="Error").click()
    page.get_by_label("Safe").select_option("no")
    chosen = [f"scene{n}" for n in (19, 17, 13, 11, 1)]
    expect(column(page, 1)).to_have_text(chosen)

    page.get_by_role("link", name="scene17").click()
    expect(page.locator(".passage dd")).to_have_text("plan 17")
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".passage dd")).to_have_text("plan 13")
    page.get_by_role("link", name="All scenes").click()
    expect(column(page, 1)).to_have_text(chosen)

    for path in tmp_path.glob("episodes/*"):
        path.unlink()
    page.get_by_role("link", name="scene17").click()
    expect(page.locator("#panes")).to_contain_text("is missing or damaged")
