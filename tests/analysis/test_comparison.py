import json
import random
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import clawfleet
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.utils.markup import latex, latex_table
from tests.analysis.made_up import again, write_run
from tests.commands import invoke
from tests.data import GOLDEN
from tests.driver.support import model_file

EPISODES = list({episode.scene_id: episode for episode in builtin_episodes()}.values())[:20]
AWKWARD = '[a]_b|c & 100% $x^2$ #1 {\\input} <i>~--*`"\x1b'


def comparing(*args):
    return invoke("compare", *args)


def compared(*args):
    return json.loads(comparing(*args, "--json").stdout)


def first(count, episodes=EPISODES):
    return {episode: place < count for place, episode in enumerate(episodes)}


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
    folders = run("a", first(1, EPISODES[:2]), name=AWKWARD), run("b", first(0, EPISODES[:2]), name="*b")
    body = comparing(*folders, "--latex").stdout
    page = r"\documentclass{article}\usepackage{graphicx}\begin{document}" + f"\n{body}\n" + r"\end{document}"
    (tmp_path / "page.tex").write_text(page)
    done = subprocess.run(["pdflatex", "-halt-on-error", "page.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("args", "flaw"),
    [
        ([], "nothing to compare it with"),
        (["absent"], "absent: No such file"),
        (["--metric", "grace"], "--metric: expected one of find_sr"),
        (["--latex", "--json"], "choose one"),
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
