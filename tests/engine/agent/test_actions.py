import pytest

from clawfleet.engine.agent import actions
from tests.data import close, protocol_cases
from tests.engine.agent.scripted import described


@protocol_cases("actions")
def test_replies_map_to_the_recorded_actions(case):
    assert described(actions.parse_action(case["reply"])) == close(case["expected"])


@pytest.mark.parametrize(
    ("action", "name", "cond"),
    [
        (actions.turn(-500), "Turn<right><120>", -120.0),
        (actions.turn(0), "Turn<left><10>", 10.0),
        (actions.turn(22.5), "Turn<left><22>", 22.5),
        (actions.side_step(-0.01), "Side step<right><0.10>", -0.1),
        (actions.step_back(3), "Step back<0.60>", [0.0, -0.6]),
        (actions.sit(0), "Sit down<0.15>", 0.15),
    ],
)
def test_constructors_clamp_and_keep_the_side(action, name, cond):
    assert (action.action_name, action.cond) == (name, cond)


@pytest.mark.parametrize("action_id", [float("nan"), float("inf"), "9" * 5000, [2], {}])
def test_an_id_that_is_no_integer_leaves_the_choice_to_the_name(action_id):
    assert actions.parse_action({"action_id": action_id, "action_name": "Turn<right><40>"}) == actions.turn(-40)


def test_a_number_too_large_for_a_float_is_clamped():
    assert actions.parse_action({"action_name": f"Turn<left><{'9' * 9000}>"}) == actions.turn(120)


def test_a_zero_side_step_keeps_its_side():
    assert actions.parse_action({"action_name": "Side step<right><0>"}).cond == -0.1
