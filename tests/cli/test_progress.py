from dataclasses import replace

import pytest

from clawfleet.cli.progress import describe_progress, progress_display
from clawfleet.driver.progress import Progress, RunProgress

SCORES = {"find_sr": 50.0, "nav_sr_20cm": 25.0, "interact_sr": None}
RUN = RunProgress(name="m", simulated=True, done=4, planned=9, success_percent=SCORES, tokens=9000, dollars=1.5)
PROGRESS = Progress(runs=[RUN], starting=False, share_done=0.5, steps_per_s=7.0, waiting={"model": 4}, seconds_left=75)
SWEEP = replace(PROGRESS, runs=[RUN, replace(RUN, name="[/b]\x1b", simulated=False, dollars=None, state="stopped")])


def test_the_first_line_has_the_scores_the_spend_and_the_time_left():
    assert describe_progress(PROGRESS) == [
        "4/9 episodes, Find 50% Nav 25%, $1.50, 0:01:15 left",
        "m (simulated): 7.0 steps/s; waiting on model 4",
    ]


def test_a_sweep_has_its_totals_first_and_then_a_line_for_each_run():
    assert describe_progress(SWEEP)[:3] == [
        "8/18 episodes, $1.50 and 9,000 tokens, 0:01:15 left",
        "m (simulated): 4/9 episodes, Find 50% Nav 25%, $1.50",
        "[/b] : 4/9 episodes, Find 50% Nav 25%, 9,000 tokens, stopped",
    ]


@pytest.mark.parametrize("columns", ["40", "80", "200"])
def test_a_terminal_of_any_width_gets_one_bar_and_the_whole_text(capsys, monkeypatch, columns):
    for name, value in ("FORCE_COLOR", "1"), ("TERM", "xterm"), ("COLUMNS", columns):
        monkeypatch.setenv(name, value)
    with progress_display() as display:
        display(SWEEP)
        shown = capsys.readouterr().err
    assert sum("━" in line for line in shown.splitlines()) == 1
    assert all(word in shown for word in ("8/18", "$1.50", "0:01:15", "left", "[/b]"))


def test_a_large_sweep_fits_the_terminal_and_shows_the_run_that_stopped(capsys, monkeypatch):
    for name, value in ("FORCE_COLOR", "1"), ("TERM", "xterm"), ("COLUMNS", "80"), ("LINES", "24"):
        monkeypatch.setenv(name, value)
    runs = [replace(RUN, name=f"a-model-with-a-long-name no-verifier seed {seed}") for seed in range(26)]
    with progress_display() as display:
        display(replace(PROGRESS, runs=[*runs, replace(RUN, state="out of budget")]))
        shown = capsys.readouterr().err
    assert len(shown.splitlines()) < 24 and shown.count("a-model") == 9
    assert all(words in shown for words in ("out of budget", "and 17 more", "7.0 steps/s"))
