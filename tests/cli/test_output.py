from clawfleet.cli.output import ProgressMeter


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
