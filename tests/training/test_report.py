"""The bundled model in half-physics, in the report's scenes, and the report itself."""

import json

import numpy as np
import pytest
from PIL import Image
from typer import BadParameter

from clawfleet.engine.motion.manifest import FUTURE
from clawfleet.engine.tasks.houses.building import RISER
from clawfleet.training import report
from clawfleet.training.report import flat_scene, seat_scene, simulate, stairs_scene
from tests.skills import save_with_skills

STANDING = 0.942  # the pelvis over the floor
WALK, UP, DOWN = ("walk_forward", (0, 0.4, 0)), ("step_climb_up", (0.28, 0.3)), ("step_climb_down", (0.2, 0.4))


def pelvis_path(results):
    """Where each chunk left the pelvis, (chunks, 3): to the left of the start, above its floor, and ahead of it."""
    return np.array([chunk.view.root for chunk in results]) * [-1, 1, -1]


def is_seated(chunk):
    return any((c.frame, c.part, c.other) == (FUTURE - 1, "pelvis", "couch") for c in chunk.contacts)


@pytest.mark.parametrize("distance", [0.2, 0.6])
def test_walking_covers_all_but_the_dropped_frame_and_touches_only_the_floor(perform, distance):
    results = simulate(flat_scene(), perform([[("walk_forward", (0, distance, 0))] * 4])[0])
    path = pelvis_path(results)
    assert (path[-1, 2] - path[0, 2]) / 3 == pytest.approx(14 / 15 * distance, rel=0.04)
    assert path[:, 1] == pytest.approx(STANDING, abs=0.01)
    assert max(contact.height for chunk in results for contact in chunk.contacts) < 0.0205


@pytest.mark.parametrize("distance", [0.2, 0.3, 0.4, 0.5])
def test_climbing_takes_the_body_up_a_flight(perform, distance):
    results = simulate(stairs_scene(distance, 5, RISER), perform([[UP] * 6 + [("stand", ())]])[0])
    assert pelvis_path(results)[-1, 1] == pytest.approx(STANDING + 5 * RISER, abs=0.02)


def test_walking_does_not_climb_a_flight(perform):
    assert pelvis_path(simulate(stairs_scene(0.4, 5, RISER), perform([[WALK] * 4])[0]))[-1, 1] < STANDING + 2 * RISER


@pytest.mark.parametrize("command", [DOWN, WALK])
def test_climbing_down_or_walking_takes_it_down(perform, command):
    results = simulate(stairs_scene(0.25, 5, -RISER), perform([[command] * 6])[0])
    assert pelvis_path(results)[-1, 1] == pytest.approx(STANDING - 5 * RISER, abs=0.02)


@pytest.mark.parametrize("gap", [0.05, 0.2])
@pytest.mark.parametrize("height", [0.42, 0.55])
def test_a_sit_lands_the_pelvis_on_the_seat_and_stays_there(perform, gap, height):
    results = simulate(seat_scene(gap, height), perform([[("sit", (height,))] * 3])[0])
    back = -pelvis_path(results)[:, 2]
    assert all(map(is_seated, results))
    assert 0.3 < back[0] < 0.4 and np.ptp(back) < 0.04


def test_walking_off_a_seat_stands_the_body_up(perform):
    results = simulate(seat_scene(0.12, 0.48), perform([[("sit", (0.5,)), WALK, WALK]])[0])
    assert [is_seated(chunk) for chunk in results] == [True, False, False]
    assert pelvis_path(results)[-1, 1] == pytest.approx(STANDING, abs=0.01)


def test_the_report_prints_json_and_draws_the_skills(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(report, "_LENGTH", 10)
    report.main(chains=2, picture=tmp_path / "skills.png", json=True)
    assert json.loads(capsys.readouterr().out)["achieved_over_commanded"]["turn angle"]["mean"] == pytest.approx(
        1, abs=0.1
    )
    assert len(Image.open(tmp_path / "skills.png").getcolors(2**24)) > 1000


def test_the_long_chain_report_names_a_missing_skill(tmp_path):
    with pytest.raises(BadParameter, match="step_back"):
        report.main(save_with_skills(tmp_path, {}, without={"step_back"}))
