import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import clawfleet
from clawfleet.cli.summary import format_summary, next_commands
from clawfleet.driver.launch import _own_timing

STORED = Path(__file__).parents[1] / "stored" / "v4"


@pytest.fixture(scope="module")
def result():
    return clawfleet.load_run(STORED)


def table(text):
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line[:1] == "|")
    return [dict(zip(head, row, strict=True)) for row in rows]


def test_one_table_has_the_scores_of_the_summary_file(result):
    text = format_summary([result])
    (row,) = table(text)
    assert float(row["FindSR"]) == pytest.approx(result.summary["high_level_success_percent"]["find_sr"], abs=0.05)
    assert list(row) == ["Agent", "Episodes", "FindSR", "NavSR@20cm", "InteractSR"]
    assert f"in {result.bill['calls']} calls" in text and len(text.splitlines()) <= 10


def test_several_runs_have_a_cost_each_and_a_caution_names_its_run(result):
    priced = replace(result, name="a|b", bill=result.bill | {"dollars": 2.5})
    broken = replace(result, name="c", bill=result.bill | {"dollars": None}, unfinished={"x": "budget"}, mixed=True)
    text = format_summary([priced, replace(broken, health={"planner_fallbacks": 3, "verifier_fallbacks": 1})])
    rows = table(text.replace(r"\|", ""))
    assert [row["Cost"] for row in rows] == ["$2.50", "no price"] and rows[1]["Fallbacks"] == "4"
    assert all(words in text for words in ("at least $2.50", "c: Mixed", "partial score is biased"))


def test_the_servers_prefix_cache_is_reported_if_it_was_measured(result):
    for rate, shown in (0.004, True), (None, False):
        own = _own_timing([{"prefix_cache": {"hit_rate": rate, "prompts_allow": 0.42}}])
        text = format_summary([replace(result, timing=result.timing | own)])
        assert ("prefix cache served 0.4% of the input tokens" in text) == shown == ("prefix" in text)


def test_lost_actors_and_fresh_starts_are_mentioned(result):
    text = format_summary([replace(result, restarts=[{}], health={"fresh_starts": 2})])
    assert "Fresh starts: 2." in text and "Actors lost: 1;" in text and "or started afresh" in text


def test_only_a_complete_run_with_no_difference_is_called_comparable(result):
    same = replace(result, differences=[], simulated=False, comparable=True, unfinished={})
    assert "Comparable with the paper." in format_summary([same])
    for other in replace(same, unfinished={"x": "budget"}), replace(same, simulated=True, comparable=False):
        assert "Comparable" not in format_summary([other]) + format_summary([same, other])


def test_the_next_commands_can_be_pasted_into_a_shell(result):
    lines = next_commands([result, result], Path("my runs/$x"), False).splitlines()[1:]
    words = [shlex.split(line, comments=True) for line in lines]
    assert words == [["clawfleet", name, "my runs/$x"] for name in ("compare", "metrics", "report")]


def test_long_names_are_wrapped_so_that_the_table_fits_a_terminal(result):
    priced = replace(result, name="gemini-3.1 no-verifier seed 0", bill=result.bill | {"dollars": 123.5})
    text, (whole, _) = format_summary([priced, priced], 80), table(format_summary([priced, priced]))
    assert max(len(line) for line in text.splitlines() if line[:1] == "|") <= 80
    first, *rest = rows = table(text)[: len(table(text)) // 2]
    assert rest and first | {"Agent": whole["Agent"]} == whole
    assert "".join(row["Agent"] for row in rows).replace(" ", "") == whole["Agent"].replace(" ", "")
