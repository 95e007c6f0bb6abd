from clawfleet.cli.output import ProgressMeter, describe_progress
from clawfleet.driver.progress import Progress, RunProgress


def test_a_log_gets_the_first_and_last_line_of_each_stage(capsys):
    with ProgressMeter("steps", "base") as meter:
        for step in range(1, 1001):
            meter(step, 1000, f"loss {1 / step:g}")
        meter(0, 0, label="saving")
    lines = ["base: 1/1,000 steps, loss 1", "base: 1,000/1,000 steps, loss 0.001", "saving"]
    assert capsys.readouterr() == ("", "\n".join(lines) + "\n")


def test_a_terminal_gets_a_bar_whose_note_is_not_markup(capsys, monkeypatch):
    for name, value in ("FORCE_COLOR", "1"), ("TERM", "xterm"), ("COLUMNS", "100"):
        monkeypatch.setenv(name, value)
    with ProgressMeter("clips") as meter:
        meter(1, 2, "[/b]")
    shown = capsys.readouterr().err
    assert "━" in shown and "1/2 clips, [/b]" in shown


def test_progress_shows_scores_rate_waits_and_time_left():
    scores = {"find_sr": 50.0, "nav_sr_20cm": 25.0, "interact_sr": None}
    run = RunProgress(name="m", simulated=True, done=4, planned=9, success_percent=scores)
    progress = Progress(runs=[run], starting=False, steps_per_s=7.0, waiting={"model": 4, "world": 1}, seconds_left=75)
    assert describe_progress(progress) == [
        "m (simulated): 4/9 episodes, so far Find 50% Nav 25%",
        "7.0 steps/s; waiting on model 4, world 1; about 0:01:15 left",
    ]
