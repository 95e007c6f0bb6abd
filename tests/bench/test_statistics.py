import numpy as np
import pytest

from clawfleet.analysis.early_stopping import EarlyStop, screening_order
from clawfleet.bench import statistics
from clawfleet.bench.statistics import TABLE_2, SyntheticModel, draw_models, simulate_sweep
from clawfleet.engine.tasks.split import builtin_episodes

SPLIT = builtin_episodes()


@pytest.mark.parametrize("layout", statistics.LAYOUTS)
def test_intervals_cover_where_ignoring_scenes_does_not(layout):
    found = statistics.interval_coverage(statistics.LAYOUTS[layout], rate=0.2, correlation=0.3, trials=200, seed=0)
    assert min(found["rate"], found["difference"]) >= 92 and found["binomial"] < 75  # 92 is 95 less two standard errors


def test_tied_models_are_seldom_called_behind_where_a_repeated_test_often_would():
    found = statistics.stopping_errors(SPLIT[:200], arms=2, trials=150, seed=0)
    assert found["wrong_percent"] <= 5 and found["z_test_percent"] > 15


def test_the_made_up_models_have_the_papers_figures_and_screening_halves_their_tokens():
    for name, model in draw_models(TABLE_2, screening_order(SPLIT, 0), np.random.default_rng(0)).items():
        assert (model.percent, np.mean(model.steps)) == pytest.approx(TABLE_2[name][:2], abs=0.1)
    found = statistics.stopping_savings(SPLIT, live=128, trials=2, seed=0)
    judged, dropped, drained = found["tokens_percent"].values()
    assert judged < dropped < drained < 50 and found["wrong_percent"] == 0


def test_episodes_in_flight_are_charged_for():
    model = SyntheticModel(success=[False] * 200, steps=[10] * 200, tokens=1, step_s=1)
    [ending] = simulate_sweep({"m": model}, SPLIT[:200], EarlyStop(width=100, min_episodes=12), live=10).values()
    # The 12th ends the second wave's second episode; by then one of the third wave has begun, and made no step.
    assert (ending.verdict.length, ending.dropped, ending.drained) == (12, 200, 210)


def test_both_reports_have_a_line_for_each_case(monkeypatch):
    monkeypatch.setattr(statistics, "builtin_episodes", lambda: SPLIT[:30])
    assert len(
        statistics.describe_stopping(statistics.measure_stopping(1, 0)).split("\n\n")[2].splitlines()
    ) == 1 + len(statistics.LIVE)
    assert statistics.describe_intervals(statistics.measure_intervals(1, 0)).count("5 scenes of 20") == len(
        statistics.CORRELATIONS
    )
