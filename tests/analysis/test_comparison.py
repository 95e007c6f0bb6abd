import json
import random
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import pytest

import clawfleet
from clawfleet.analysis.arms import load_arms
from clawfleet.analysis.comparison import Comparison
from clawfleet.analysis.figures import ComparisonFigures
from clawfleet.analysis.measures import TABLE_2
from clawfleet.analysis.report.humanclaw import humanclaw_report
from clawfleet.engine.agent.kinds import CONNECTED_AGENT
from clawfleet.engine.store.sweep_order import write_sweep_order
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.utils.markup import latex, latex_table
from tests.analysis.made_up import again, write_run
from tests.analysis.rollouts import edit_json
from tests.commands import invoke
from tests.data import GOLDEN
from tests.driver.support import model_file

EPISODES = list({episode.scene_id: episode for episode in builtin_episodes()}.values())[:20]
REAL = {"simulated_calls": 0}
AWKWARD = '[a]_b|c & 100% $x^2$ #1 {\\input} <i>~--*`"\x1b'


def comparing(*args):
    return invoke("compare", *args)


def compared(*args):
    return json.loads(comparing(*args, "--json").stdout)


def first(count, episodes=EPISODES):
    return {episode: place < count for place, episode in enumerate(episodes)}


def assert_compiles(body, folder):
    page = r"\documentclass{article}\usepackage{graphicx}\begin{document}" + f"\n{body}\n" + r"\end{document}"
    (folder / "page.tex").write_text(page)
    done = subprocess.run(["pdflatex", "-halt-on-error", "page.tex"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.fixture
def run(undisturbed, tmp_path):
    return lambda folder, outcomes, **keys: write_run(undisturbed.output, tmp_path / folder, outcomes, **keys)


def test_two_runs_of_a_model_that_flips_one_answer_in_twenty(tmp_path):
    draw, flips = random.Random(11), []

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            flips.append(draw.random() < 0.05)
            plan = {"action_id": 2, "action_name": f"Turn<{'right' if flips[-1] else 'left'}><30>"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": json.dumps(plan)}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, max_tokens in ("a", 100), ("b", 200):
            model = model_file(tmp_path, f"http://127.0.0.1:{server.server_port}/v1", max_tokens=max_tokens)
            flags = {"episodes": "builtin:3", "max_steps": 4, "serial": True}
            clawfleet.run(clawfleet.RunConfig(output=tmp_path / name, model_config=model, **flags))
        server.shutdown()
    assert len(flips) == 24  # one call a step, episode after episode
    steps = [next((step for step in range(4) if flips[at + step] != flips[12 + at + step]), None) for at in (0, 4, 8)]
    assert None in steps and any(steps)
    found = compared(tmp_path / "a", tmp_path / "b")
    [pair] = found["pairs"]
    assert [row["step"] for row in pair["divergences"]] == steps
    assert found["settings"] == {"model.max_tokens": {"a": 100, "b": 200}}
    assert all(row["low"] < 0 < row["high"] for row in pair["differences"].values())
    text = comparing(tmp_path / "a", tmp_path / "b").stdout
    assert r"Turn\<right\>\<30\>" in text and f"acted differently in {3 - steps.count(None)} of 3" in text


def test_a_difference_is_paired_and_more_comparisons_widen_it(run):
    a, b, c = (run(name, first(count), name=name) for name, count in zip("abc", (4, 14, 15), strict=True))
    alone = compared(a, b, "--metric", "FindSR")
    row = alone["pairs"][0]["differences"]["find_sr"]
    assert (alone["comparisons"], row["baseline_rate"], row["rate"], row["estimate"]) == (1, 20, 70, 50)
    assert row["clear"] and 15 < row["low"] < 25
    together = compared(a, b, c, "--all-pairs")
    assert [(pair["arm"], pair["baseline"]) for pair in together["pairs"]] == [("b", "a"), ("c", "a"), ("c", "b")]
    assert together["comparisons"] == 24 and together["pairs"][0]["differences"]["find_sr"]["low"] < row["low"] - 10
    unrelated = run("d", first(14, EPISODES[::-1]), name="d")  # b's rate, on other episodes
    assert compared(a, unrelated, "--metric", "find_sr")["pairs"][0]["differences"]["find_sr"]["low"] < row["low"] - 5


def test_a_sweeps_seeds_and_rollouts_are_pooled(run, tmp_path):
    few = EPISODES[:4]
    for seed, count in enumerate((1, 3)):
        run(f"sweep/m/base/seed-{seed}", first(count, few), seed=seed)
        run(f"sweep/twin/base/seed-{seed}", first(0, few), seed=seed)  # another checkpoint under the same name
    short = run("sweep/m/short/seed-0", first(4, few) | first(0, map(again, few)), max_steps=2)
    found = compared(short, tmp_path / "sweep")
    assert [(arm["name"], arm["seeds"], arm["episodes"]) for arm in found["arms"]] == [
        ("m/short", [0], 4),
        ("m/base", [0, 1], 4),
        ("twin/base", [0, 1], 4),
    ]
    rollouts, seeds, _ = (arm["rates"]["find_sr"] for arm in found["arms"])
    assert (rollouts["estimate"], [row["rate"] for row in rollouts["spread"]["each"]]) == (50, [100, 0])
    assert (seeds["estimate"], seeds["episodes"], seeds["spread"]["sd"]) == pytest.approx((50, 4, 50 / 2**0.5))
    text = comparing(tmp_path / "sweep").stdout
    assert "m/base (2 seeds, simulated)" in text and "25.0-75.0" in text and "The arms differ in max_steps" in text
    cells = sorted(tmp_path.glob("sweep/m/base/*"))
    assert [arm["seeds"] for arm in compared(*cells, short)["arms"]] == [[0, 1], [0]]
    assert compared(*cells)["settings"] == {"seed": {"seed-0": [0], "seed-1": [1]}}


def test_partial_stopped_and_empty_runs_say_so(run):
    few = EPISODES[:4]
    whole, gap = run("whole", first(2, few)), first(4, few) | {few[2]: None}
    verdict = {"reason": "why", "judged": [e.key for e in few[:2]], "estimate": 100, "low": 50, "high": 100}
    stopped, partial, empty = run("stop", gap, early_stop=verdict), run("part", gap), run("none", dict.fromkeys(few))
    pairs = compared(empty, whole, stopped, partial)["pairs"]
    assert [(pair["baseline"], pair["differences"]["find_sr"]["episodes"]) for pair in pairs] == [
        ("whole", 2),
        ("whole", 3),
    ]
    assert pairs[1]["only_in_baseline"] == [few[2].key]
    done = comparing(empty, whole, stopped, partial)
    for words in "stop: stopped early (why)", "part: partial", "none: without a scored", "only the 3 in both":
        assert words in done.stdout
    assert (done.exit_code, comparing(whole, stopped).exit_code) == (1, 0)
    assert "nothing is paired" in comparing(whole, run("apart", first(1, EPISODES[4:6]))).stdout


def test_the_releases_output_is_paired_with_ours(undisturbed, tmp_path):
    tree = shutil.copytree(undisturbed.output, tmp_path / "tree", ignore=shutil.ignore_patterns("run.json", "journal"))
    min(tree.rglob("trajectory_before.npz")).write_bytes(b"PK\3\4cut short")
    found = compared(undisturbed.output, tree)
    [pair] = found["pairs"]
    assert sorted(row["status"] for row in pair["divergences"]) == ["same", "unreadable"]
    assert pair["differences"]["find_sr"]["episodes"] == 2 and "settings are unknown" in " ".join(found["notes"])
    real = compared(undisturbed.output, GOLDEN / "world" / "rollout")
    assert real["pairs"][0]["only_in_arm"] == ["boxroom_ep1_couch"] and "model.model" not in real["settings"]


def test_a_name_stays_text(run):
    folders = run("a", first(1, EPISODES[:2]), name=AWKWARD), run("b", first(0, EPISODES[:2]), name="b")
    assert r"| \[a\]\_b\|c & 100% $x^2$ #1 {\\input} \<i\>\~--\*\`" in comparing(*folders).stdout
    text = comparing(*folders, "--latex").stdout
    assert r"{[}a{]}\_b\textbar{}c \& 100\% \$x\textasciicircum{}2\$ \#1 \{\textbackslash{}input\}" in text
    assert latex("-1.5 to -0.5, gpt-5 --x") == "$-$1.5 to $-$0.5, gpt-5 {-}-x"


def test_a_long_latex_table_is_split_and_loses_no_row():
    pages = latex_table("t", [["head"], *[["row"]] * 81]).split("\n\n")
    assert [(page.count("head"), page.count("row ")) for page in pages] == [(1, 40), (1, 40), (1, 1)]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(run, tmp_path):
    folders = run("a", first(1, EPISODES[:2]), name=AWKWARD, health=REAL), run("b", first(0, EPISODES[:2]), name="*b")
    edit_json(folders[0] / "run.json", lambda row: row.update(differences=[]))
    body = comparing(*folders, "--latex").stdout + comparing(*folders, "--latex", "--paper").stdout
    assert "Gemini-3.1" in body
    assert_compiles(body, tmp_path)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_of_many_arms_compiles(run, tmp_path):
    for n in range(10):
        run(f"sweep/{n}", dict(zip(EPISODES[:4], map(int, f"{n:04b}"), strict=True)), name=f"m{n}")
    body = comparing(tmp_path / "sweep", "--latex", "--all-pairs", "--metric", "NavSR@20cm").stdout
    assert body.count(r"\begin{table}") > 90
    assert_compiles(body, tmp_path)


@pytest.mark.parametrize(
    ("args", "flaw"),
    [
        ([], "nothing to compare it with"),
        (["absent"], "absent: No such file"),
        (["--metric", "grace"], "--metric: expected one of find_sr"),
        (["--latex", "--json"], "choose one"),
        (["--figures", __file__], "is a file, not a folder"),
    ],
)
def test_bad_input_is_named(undisturbed, args, flaw):
    with pytest.raises(clawfleet.InputError, match=flaw):
        comparing(undisturbed.output, *args)


def test_two_revisions_of_a_model_are_not_pooled_as_its_seeds(run):
    folders = [run(f"r{seed}", first(1, EPISODES[:2]), seed=seed) for seed in (0, 1)]
    for folder in folders:
        for path in folder.glob("*/*/health.json"):
            path.write_text(path.read_text().replace('"revision": null', f'"revision": "{folder.name}"'))
    other = run("other", first(1, EPISODES[:2]), name="n")
    assert len(compared(*folders, other)["arms"]) == 3 and "model.revision" in comparing(*folders).stdout


def test_table_2_has_the_summarys_figures_each_within_its_interval(run):
    folder, draw = run("a", first(7)), random.Random(3)
    for path in sorted(folder.glob("*/*/metrics.json")):
        row, objects, steps = json.loads(path.read_bytes()), draw.randrange(3), draw.randrange(1, 100)
        row["body_scene"] |= dict.fromkeys(
            ("affected_dynamic_object_count", "mapped_affected_dynamic_object_count"), objects
        )
        row["body_scene"]["affected_object_path_length_sum_m"] = objects * draw.random()
        row["action_quality"]["motion_jerk_m_s3"] = 9 * draw.random() if steps > 20 else None
        row["cost"] |= {"decision_steps": steps, "input_tokens": 10 * steps**2, "visible_output_tokens": 50 + steps}
        row["body_scene"]["collision_step_fraction"] = draw.random()
        path.write_text(json.dumps(row))
    sections = clawfleet.load_run(folder).summary.values()
    summary = {key: value for section in sections if isinstance(section, dict) for key, value in section.items()}
    [arm] = compared(folder, "--paper")["arms"]
    assert len(TABLE_2) == 10
    for key in TABLE_2:
        rate = arm["rates"][key]
        assert rate["estimate"] == pytest.approx(summary[key], abs=1e-5) and rate["low"] < summary[key] < rate["high"]
    [pair] = compared(run("b", first(7), name="b"), folder, "--metric", "steps", "--metric", "Jerk")["pairs"]
    assert [*pair["differences"]] == ["average_steps", "motion_jerk_m_s3"]
    assert pair["differences"]["average_steps"]["estimate"] == pytest.approx(summary["average_steps"] - 3)


def test_only_a_comparable_run_is_set_beside_the_papers_rows(run):
    ours, other = (run(name, first(1, EPISODES[:2]), name=name, health=REAL) for name in ("ours", "other"))
    assert "Gemini-3.1" not in comparing(ours, other).stdout
    edit_json(ours / "run.json", lambda row: row.update(differences=[]))
    text = comparing(ours, other, "--paper", "--latex").stdout
    assert r"Gemini-3.1 & 1218 & 64.9 & 42.4 & 16.8 & 39.5 & 1.50 & 1.22 & 5.7 & 59.1 & 5890 & 311 \\" in text
    assert text.count("Not comparable with the paper: other.") == text.count(r"\begin{table}") == 3
    assert all(block.startswith(("%", r"\begin{table}")) for block in text.split("\n\n"))  # a paper can include it


def test_a_partial_run_is_not_called_comparable(run):
    whole = run("whole", first(1, EPISODES[:2]), name="whole", health=REAL)
    part = run("part", {EPISODES[0]: True, EPISODES[1]: None}, name="part", health=REAL)
    for folder in whole, part:
        edit_json(folder / "run.json", lambda row: row.update(differences=[]))
    assert "Not comparable with the paper: part." in comparing(whole, part, "--paper", "--latex").stdout
    assert "Gemini-3.1" not in comparing(part, "--paper").stdout
    scores = humanclaw_report([whole, part]).sections[0].blocks[0]
    assert scores.note.endswith("Comparable with the published rows: whole. Comparable once complete: part.")


def test_each_table_names_the_protocols_and_tool_agents_are_compared_overall(run):
    planner = run("p", first(4), name="p")
    tools = run("t", first(9), name="t", agent="tools", prompts={"name": "native-actions-v2", "digest": ""})
    found = compared(planner, tools)
    seats = [episode.object_category in ("bed", "couch", "toilet") for episode in EPISODES]
    differences = found["pairs"][0]["differences"]
    assert differences["overall_sr"]["estimate"] == 25
    assert differences["navigation_sr"]["rate"] == pytest.approx(100 * seats[:9].count(False) / seats.count(False))
    text = comparing(planner, tools, "--latex").stdout
    assert text.count("Protocol: planner-verifier for p; native-actions-v2 for t.") == text.count(r"\caption") > 4
    assert "Navigation & Interaction & Overall" in text


def test_the_baseline_is_the_first_cell_of_the_sweep_file(run, tmp_path, caplog):
    cells = ("z/plain", "z/long", "a/plain")
    runs = [run(f"sweep/{cell}/seed-0", first(1, EPISODES[:1]), max_steps=n) for n, cell in enumerate(cells)]
    run("sweep/dropped/plain/seed-0", first(1, EPISODES[:1]), max_steps=9)

    def names(folder):
        return [arm["name"] for arm in compared(tmp_path / folder)["arms"]]

    write_sweep_order(tmp_path / "sweep", [tmp_path / "sweep/not/begun/seed-0", *runs])
    assert names("sweep") == [*cells, "dropped/plain"] and names("sweep/z") == ["plain", "long"]
    assert [arm["name"] for arm in compared(runs[0], runs[2])["arms"]] == ["z", "a"]
    (tmp_path / "sweep/sweep.json").write_text('{"method": "grid"}')
    assert names("sweep/z") == ["long", "plain"] and "alphabetical order" in caplog.text


def test_wins_and_losses_are_listed_and_link_to_the_seeds_that_show_them(run, tmp_path):
    few = EPISODES[:3]
    for name, seed, outcomes in ("a", 0, "100"), ("a", 1, "110"), ("b", 0, "010"), ("b", 1, "110"):
        run(f"sweep/{name}/seed-{seed}", dict(zip(few, map(int, outcomes), strict=True)), name=name, seed=seed)
    outcomes = compared(tmp_path / "sweep")["pairs"][0]["outcomes"]
    [won], [lost] = outcomes["won"], outcomes["lost"]
    assert (won["episode"], won["score"], won["baseline_score"]) == (few[1].key, 1, 0.5)
    assert (lost["episode"], outcomes["tied"]) == (few[0].key, 1)
    page, _, state = lost["link"].partition("#")
    assert page == (tmp_path / "sweep/report/episode.html").as_uri()
    assert (parse_qs(state)["run"], parse_qs(state)["with"]) == (["b, seed 0"], ["a, seed 0"])
    text = comparing(tmp_path / "sweep").stdout
    assert f"- lost, 50% against 100%: [{few[0].key}]({lost['link']})" in text and "clawfleet report /" in text


def test_an_outside_agent_with_a_model_of_its_own_is_not_drawn_as_free(run):
    folders = run("a", first(1, EPISODES[:2]), name="a"), run("own", first(2, EPISODES[:2]), agent=CONNECTED_AGENT)
    for path in folders[1].glob("*/*/health.json"):
        edit_json(path, lambda row: row.update(tallies=[]))
    assert clawfleet.load_run(folders[1]).bill is None
    _, figure = next(ComparisonFigures(Comparison(load_arms(folders))).draw())
    assert [bar.lines[0].get_ydata()[0] for bar in figure.axes[0].containers] == [50]
    [cost] = (section for section in humanclaw_report(folders).sections if section.title == "Cost")
    assert [point.label.name for point in cost.blocks[0].points] == ["a"]


def test_the_figures_draw_the_tables_numbers_and_name_the_protocols(run, tmp_path):
    few = builtin_episodes()[:30:5]
    folders = run("a", first(2, few), name=AWKWARD), run("b", first(6, few), name="b", verifier=False)
    figures = ComparisonFigures(Comparison(load_arms(folders), ["NavSR@20cm"]))
    drawn = dict(figures.draw())

    def points(name):
        return [tuple(bar.lines[0].get_xydata()[0]) for bar in drawn[name].axes[0].containers]

    bill = clawfleet.load_run(folders[0]).bill
    tokens = (bill["input_tokens"] + bill["output_tokens"]) / 6
    assert points("success-against-cost") == [pytest.approx((tokens, 100 / 3)), (tokens, 100)]
    ticks = [label.get_text().split("\n")[0] for label in drawn["success-by-category"].axes[0].get_xticklabels()]
    solved = {ticks[round(x)].replace(" ", "_") for x, y in points("success-by-category")[: len(ticks)] if y}
    assert solved == {episode.object_category for episode in few[:2]}
    assert [text.get_text() for text in drawn["root-causes"].axes[0].texts][-2:] == ["33.3", "100.0"]
    assert all(
        "planner without verifier for b" in " ".join(each.texts[0].get_text().split()) for each in drawn.values()
    )

    paths = compared(folders[0], "--metric", "FindSR", "--figures", tmp_path / "new" / "figures")["figures"]
    assert [Path(path).read_bytes()[:4] for path in paths] == [b"%PDF", b"\x89PNG"] * 4
