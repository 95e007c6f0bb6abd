import json

import pytest

import clawfleet
from clawfleet.analysis import tables
from clawfleet.engine.tasks.episode import SEAT_CATEGORIES
from clawfleet.engine.tasks.split import builtin_episodes
from tests.analysis.made_up import again, write_run

EPISODES = list({episode.scene_id: episode for episode in builtin_episodes()}.values())[:12]
SEATED = [episode for episode in EPISODES if episode.object_category in SEAT_CATEGORIES]
OTHERS = [episode for episode in EPISODES if episode not in SEATED]


@pytest.fixture
def run(undisturbed, tmp_path):
    def made(outcomes, name="m", **keys):
        return clawfleet.load_run(write_run(undisturbed.output, tmp_path / name, outcomes, name=name, **keys))

    return made


def rows(text, title):
    lines = text.split(title + "\n\n")[1].split("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_every_rate_has_an_interval_and_the_summary_is_as_it_was(run):
    result = run({episode: place < 3 for place, episode in enumerate(EPISODES)})
    printed = tables.result_as_json(result)
    statistics = printed.pop("run")["statistics"]
    assert printed == result.summary and (statistics["extremes"], statistics["early_stop"]) == ({}, None)
    body = result.summary["body_scene"]
    rates = result.summary["high_level_success_percent"] | body["collision_by_body_group_percent"]
    rates["collision_step_percent"] = body["collision_step_percent"]
    counts = [statistics["intervals"].pop(rate)["episodes"] for rate in ("navigation_sr", "overall_sr")]
    assert counts == [len(EPISODES) - len(SEATED), len(EPISODES)]
    assert {rate: row["estimate"] for rate, row in statistics["intervals"].items()} == pytest.approx(rates)
    assert statistics["intervals"]["interact_sr"]["episodes"] == len(SEATED)
    text = tables.format_results([result])
    assert rows(text, "Success (%), 95% interval")[0][1] == "5.5-57.2"  # 3 of 12, each in its own scene
    assert "worst" not in text and "one scene" not in text


def test_an_interval_from_one_scene_is_marked(run):
    text = tables.format_results([run({EPISODES[0]: True, again(EPISODES[0]): False})])
    assert rows(text, "Success (%), 95% interval")[0][1] == "1.3-98.7^" and "^ From one scene" in text


def test_best_and_worst_cases_count_only_seat_episodes_toward_interact(run):
    result = run({SEATED[0]: True, SEATED[1]: False, again(SEATED[1]): None, OTHERS[0]: None, OTHERS[1]: None})
    extremes = tables.result_as_json(result)["run"]["statistics"]["extremes"]
    assert extremes["find_sr"] == {"worst": 20, "best": 80}
    assert extremes["interact_sr"] == pytest.approx({"worst": 100 / 3, "best": 200 / 3})
    [row] = rows(tables.format_results([result]), "all succeed")
    assert (row[1], row[6]) == ("20.0-80.0", "33.3-66.7")


def test_a_sweeps_table_has_every_row_and_says_once_what_all_share(run):
    done = dict.fromkeys(EPISODES[:2], True)
    results = [
        run(done, "a", health={"timeouts": 2}),
        run(done, "b", differences=["no verifier"]),
        run(dict.fromkeys(done), "dead key"),
    ]
    text = tables.format_results(results)
    assert [row[:3] for row in rows(text, "Success (%)")][1:] == [
        ["b (simulated)", "2", "100.0"],
        ["dead key (partial)", "0", "n/a"],
    ]
    assert [text.count(words) for words in ("generated houses", "no verifier", "timeouts 4", "never looks")] == [1] * 4


def test_a_run_that_was_stopped_early_is_scored_on_its_judged_prefix(run):
    outcomes = dict(zip(EPISODES, [True, False, False, False, None, True, True], strict=False))
    verdict = {"reason": "FindSR is behind x", "judged": [e.key for e in EPISODES[:4]], "estimate": 25, "low": 14}
    result = run(outcomes, early_stop=verdict | {"high": 57})
    text, printed = tables.format_results([result]), tables.result_as_json(result)
    assert rows(text, "Success (%)")[0][:3] == ["m (simulated, stopped early, partial)", "4", "25.0"]
    assert "FindSR is behind x" in text and "14.0-57.0%" in text and "biased" not in text
    assert printed["counts"]["episodes"] == printed["run"]["statistics"]["intervals"]["find_sr"]["episodes"] == 4
    assert json.loads(json.dumps(printed))["run"]["statistics"]["early_stop"] == verdict | {"high": 57}
    with pytest.raises(clawfleet.InputError, match=r"run\.json: early_stop: high: required"):
        tables.format_results([run(outcomes, "damaged", early_stop=verdict)])
    assert "Stopped early" not in tables.format_results(
        [run(dict.fromkeys(outcomes, True), "whole", early_stop=verdict)]
    )
