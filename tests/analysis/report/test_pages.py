"""The report as a browser shows it, from disk."""

import base64
import csv
import json
import os
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from clawfleet.analysis.maps.build import MAPS_FOLDER, build_house_map
from clawfleet.analysis.maps.scene_map import write_map
from clawfleet.analysis.report.content import (
    Cell,
    Column,
    EpisodeDetail,
    Label,
    Listing,
    ListingEntry,
    Moment,
    Passage,
    ReportContent,
    Section,
    Table,
)
from clawfleet.analysis.report.meanings import HUMANCLAW_MEANINGS
from clawfleet.analysis.report.writer import write_report_folder
from clawfleet.cli.results import write_report
from clawfleet.engine.tasks.split import builtin_episodes
from tests.analysis.made_up import write_run
from tests.analysis.report.browser import CHROMIUM, chromium
from tests.analysis.rollouts import THE_RELEASES, edit_json
from tests.commands import invoke
from tests.data import ROOT
from tests.driver.support import logs_in

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def tab(markup_report, tmp_path_factory):
    with chromium() as browser:
        page = browser.new_page(bypass_csp=True)  # escaping must hold without the policy's help
        page.set_default_timeout(120_000)
        page.errors = []
        (blank := tmp_path_factory.mktemp("blank") / "blank.html").touch()
        page.blank = blank.as_uri()  # about:blank would cost two new renderer processes for each test
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or page.errors.append(request))
        yield page


@pytest.fixture
def page(tab):
    tab.goto(tab.blank)
    tab.set_viewport_size({"width": 920, "height": 520})  # just wide enough for two columns, and quick to paint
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
    expect(page.locator(".passage h4").nth(1)).to_have_text("Verifier replaced Walk<forward><fast>")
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


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A report of two runs, a and b, with 30 episodes each. By Error they sort in opposite orders."""
    events = {2: {"override": "overridden"}, 3: {"collision": "collision: leg"}, 6: {"collision": "collision: head"}}
    moments = [Moment(title=f"move {at}", events=events.get(at, {}), bad=["refused"] * (at == 4)) for at in range(8)]

    def entry(run, n):
        values = {"Cause": ("lost", "stuck")[n % 2], "Error": 30 - n if run else n}
        exported = {"run": "ab"[run], "key": f"e{n}", "note": '=1,"é"\r\n'}
        detail = EpisodeDetail(moments=moments, recorded=["view", "collision"])
        return ListingEntry(run=run, key=f"e{n}", values=values, exported=exported, detail=lambda: detail)

    columns = [Column("Cause", "choice"), Column("Error", "number")]
    listing = Listing(columns, [entry(run, n) for run in (0, 1) for n in range(30)], csv_columns=["run", "key", "note"])
    scores = Table("Scores", ["Run", "Error"], [(Label("a", 0), [Cell("15", filters={"Run": "a", "Cause": "stuck"})])])
    report = ReportContent(
        task="T",
        runs=[Label("a", 0), Label("b", 1)],
        sections=[Section("Scores", [scores])],
        listing=listing,
        meanings={"Error": "How far it missed.", "stuck": "It did not move."},
    )
    return write_report_folder(report, tmp_path_factory.mktemp("site")).parent.as_uri()


def focus(page):
    """The text of the element that has the focus. Nothing may cover it, and it must be in the window."""
    return page.evaluate("""() => {
        const node = document.activeElement, { x, y, width, height } = node.getClientRects()[0];
        const top = document.elementFromPoint(x + Math.min(width / 2, 8), y + Math.min(height / 2, 8));
        return node !== document.body && node.contains(top) ? node.id || node.textContent : `hidden: ${node.outerHTML}`;
    }""")[:80]


def test_the_csv_has_the_rows_that_the_list_shows_in_its_order(tab, site):
    with tab.context.browser.new_page() as page:  # with the content security policy in force
        page.goto(f"{site}/index.html#episodes?Cause=stuck&sort=Error&down=1")
        with page.expect_download() as started:
            page.get_by_role("link", name="Download CSV (30 rows)").click()
        with started.value.path().open(encoding="utf-8-sig", newline="") as file:
            rows = [*csv.DictReader(file)]
        shown = zip(*(column(page, number).all_text_contents() for number in (1, 2)), strict=True)
        assert [(row["key"], row["run"]) for row in rows[:25]] == [*shown] and len(rows) == 30
        assert rows[0] == {"run": "a", "key": "e29", "note": '\'=1,"é"  '}
        assert started.value.suggested_filename == "episodes.csv"


def test_the_filter_outlives_the_headers_links_and_back(page, site):
    page.goto(f"{site}/index.html")
    page.get_by_label("Cause").select_option("stuck")
    for link in "Scores", "clawfleet", "Episodes":
        page.locator(".top").get_by_role("link", name=link).click()
    page.get_by_role("link", name="e3", exact=True).first.click()
    page.wait_for_selector(".pane")
    page.get_by_role("link", name="clawfleet").click()
    expect(page.locator("#count")).to_have_text("1–25 of 30 (60 in all)")
    page.go_back()
    page.go_back()
    expect(page.get_by_role("link", name="e3", exact=True).first).to_be_focused()
    expect(page.locator("#count")).to_have_text("1–25 of 30 (60 in all)")


def test_next_follows_the_list_after_the_run_is_changed(page, site):
    page.goto(f"{site}/index.html#episodes?Run=a&Cause=stuck&sort=Error")
    page.get_by_role("link", name="e3", exact=True).click()
    page.select_option("#run", "b")
    for link, key in ("Next", "e5"), ("Next", "e7"), ("Previous", "e5"):
        page.locator(".top").get_by_role("link", name=link).click()
        expect(page.locator("#title")).to_have_text(key)
        expect(page.locator(".pane h2")).to_have_text("b")
    page.get_by_role("link", name="All episodes").click()
    expect(page.get_by_role("link", name="e5", exact=True)).to_be_focused()
    assert set(column(page, 2).all_text_contents()) == {"a"}


def test_an_address_that_names_an_unknown_run_gets_a_message(page, site):
    page.goto(f"{site}/episode.html#key=e1&run=c")
    expect(page.get_by_role("alert")).to_contain_text("This report has no run “c”")
    assert not page.locator(".pane").count()
    page.select_option("#run", "b")
    expect(page.locator(".pane h2")).to_have_text("b")
    page.goto(f"{site}/episode.html#key=e1&run=a&with=c")
    expect(page.get_by_role("alert")).to_contain_text("no run “c”. Nothing is shown beside")
    page.goto(f"{site}/index.html#episodes?Run=c")
    expect(page.locator("#message")).to_have_text("This report has no run “c”.")


def test_the_timeline_names_each_event_and_goes_to_the_next(page, site):
    page.goto(f"{site}/episode.html#key=e1&run=a")
    expect(page.locator(".timeline button span")).to_have_text(
        ["Target in view", "Collision", "Override", "Flawed reply"]
    )
    colours = page.locator(".ticks .on").evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")
    assert len(colours) == 4 and len(set(colours)) == 3
    for key, step in ("c", 3), ("c", 6), ("c", 3), ("Shift+C", 6), ("o", 2), ("f", 4), ("t", 4):
        page.keyboard.press(key)
        assert page.locator("#position").text_content() == f"Step {step} / 7"
    page.get_by_role("button", name="Next collision").click()
    expect(page.locator(".moment h3")).to_have_text("Step 6move 6collision: head")


def test_the_keyboard_alone_keeps_its_focus_in_view(page, site):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return focus(page)

    page.set_viewport_size({"width": 390, "height": 600})
    page.goto(f"{site}/index.html")
    page.get_by_role("link", name="15", exact=True).focus()
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Episodes")).to_be_focused()
    page.get_by_role("button", name="Clear").press("Enter")
    page.locator("#later").focus()
    assert press("Enter", "Enter", "Enter") == "later"  # the last page is short, and has no next
    expect(page.locator("#count")).to_have_text("51–60 of 60")
    passed = [press("Shift+Tab") for _ in range(17)]
    assert passed[:4] == ["earlier", "csv", "e29", "e28"] and not [text for text in passed if "hidden" in text]

    page.get_by_role("link", name="e28").press("Enter")
    page.wait_for_selector(".pane")
    assert (focus(page), press("Tab", "ArrowUp")) == ("title", "run")
    expect(page.locator(".pane h2")).to_have_text("a")
    assert (focus(page), press("Shift+Tab", "Enter")) == ("run", "later")
    expect(page.locator("#title")).to_have_text("e29")
    assert focus(page) == "later"  # although the list has ended
    page.locator("#back").press("Enter")
    expect(page.locator("#count")).to_have_text("51–60 of 60")
    assert focus(page) == "e29"


def test_a_metric_and_a_cause_are_explained_where_they_appear(page, markup_report):
    page.goto(markup_report.index.as_uri())
    tooltip = page.get_by_role("tooltip")
    page.get_by_text("GeoFindSR", exact=True).first.focus()
    expect(tooltip).to_contain_text("at least 100 pixels")
    page.keyboard.press("Escape")
    expect(tooltip).to_be_hidden()
    cause = page.locator("#list tbody .explained", has_text=": ").first
    cause.hover()
    expect(tooltip).to_have_text(meaning := HUMANCLAW_MEANINGS[cause.text_content()])
    cause.locator("xpath=ancestor::tr").get_by_role("link").click()
    expect(page.locator(".facts")).to_contain_text(meaning)


def test_two_runs_share_one_screen_of_a_phone(page, markup_report):
    page.set_viewport_size({"width": 390, "height": 844})
    view(page, markup_report, run="m", **{"with": markup_report.name})
    page.locator(".glance").first.evaluate("node => node.scrollIntoView()")
    for part in page.locator(".pictures img, .map, .timeline").all():
        box = part.bounding_box()
        assert box["width"] > 160 and 100 < box["y"] < 844 - box["height"]
    assert [part.bounding_box()["width"] > 330 for part in page.locator(".moment").all()] == [True, True]
    assert fits_a_phone(page)


def test_a_habitat_run_is_drawn_on_its_saved_map(page, tmp_path):
    """A stored run is relabelled as Habitat's, and the map of its house stands in for a navmesh."""
    run = shutil.copytree(ROOT / "tests" / "stored" / "v5", tmp_path / "run")
    habitat = json.loads((THE_RELEASES / "replay_manifest.json").read_bytes())
    sections = {key: habitat[key] for key in ("profile", "physics", "assets")}
    edit_json(next(run.glob("*/*/replay_manifest.json")), lambda row: row.update(sections))
    edit_json(run / "run.json", lambda row: row["settings"].update(world="habitat", split="val"))
    write_map(
        run / MAPS_FOLDER / "house00.npz", build_house_map("house00"), habitat["assets"]["scene_instance"]["sha256"]
    )
    page.goto(write_report([run]).as_uri())
    expect(page.locator("#list tbody")).to_contain_text("easy")
    expect(page.get_by_text("the authors count 281 / 559 / 378")).to_be_visible()
    page.get_by_role("link", name="house00_ep6_chair").click()
    expect(page.locator(".pictures img")).to_have_js_property("naturalWidth", 224)
    counts = {kind: page.locator(f".map .{kind}").count() for kind in ("floor", "fixed", "target", "wall")}
    assert counts["floor"] > 50 and counts["fixed"] and counts["target"] and not counts["wall"]  # strips, not rooms


def test_a_tree_that_the_release_wrote_shows_its_replies_and_says_what_it_lacks(page, tmp_path):
    tree = shutil.copytree(THE_RELEASES.parents[1], tmp_path / "tree")
    page.goto(write_report([tree]).as_uri())
    expect(page.locator(".warnings")).to_contain_text("written without a run.json")
    assert not page.get_by_text("Published in the paper").count()
    page.get_by_role("link", name="boxroom_ep1_couch").click()
    expect(page.locator(".pane .warnings")).to_contain_text("images and collisions cannot be shown")
    page.keyboard.press("ArrowRight")
    reply = json.loads((THE_RELEASES / "step001_percept_mid_low.json").read_bytes())["response"]
    expect(page.locator(".moment dd").first).to_have_text(reply["visible_state"])
    assert page.locator(".map .route").count() and not page.get_by_role("button", name="Next collision").count()


def test_a_comparable_run_is_set_beside_the_paper_and_compare_links_to_its_wins(page, undisturbed, tmp_path):
    episodes = builtin_episodes()[:3]
    for name, outcomes in ("old", (True, False, False)), ("new #1", (False, True, False)):
        outcomes = dict(zip(episodes, outcomes, strict=True))
        run = write_run(undisturbed.output, tmp_path / name, outcomes, name=name, health={"simulated_calls": 0})
    edit_json(run / "run.json", lambda row: row.update(differences=[]))
    page.goto(write_report([tmp_path / "old", tmp_path], tmp_path / "report").as_uri())
    scores = page.locator(".card").first
    expect(scores.locator("tr", has_text="Gemini-3.1")).to_contain_text("64.9")
    expect(scores).to_contain_text("Comparable with the published rows: new #1.")
    page.locator(".card", has_text="won and lost").get_by_role("link").first.click()
    expect(column(page, 1)).to_have_text([episodes[1].key])
    column(page, 1).get_by_role("link").click()
    expect(page.locator(".pane h2")).to_have_text(["new #1", "old"])

    [pair] = json.loads(invoke("compare", run, tmp_path / "old", "--json").stdout)["pairs"]
    page.goto(pair["outcomes"]["won"][0]["link"])
    expect(page.locator("#title")).to_have_text(episodes[0].key)
    expect(page.locator(".pane h2")).to_have_text(["old", "new #1"])
