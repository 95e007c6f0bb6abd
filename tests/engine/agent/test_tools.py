import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.agent.actions import declared_actions
from clawfleet.engine.agent.tools import AcceptedCall, RejectedCall, ToolSession
from clawfleet.engine.motion.skills import Declaration, Parameter

TURN = {"request_id": "a", "observation_id": 0, "action_name": "Turn right 120", "visible_state": "A wall."}
NAMES = ["walk_forward", "stand", "turn", "step_climb_up", "sit", "step_back", "side_walk", "step_climb_down"]


def call(name="turn", **changes):
    return {"id": "c", "name": name, "arguments": json.dumps(TURN | changes)}


def test_the_tools_are_the_eight_skills_in_the_order_of_their_ids():
    tools = ToolSession().tools()
    assert [tool.name for tool in tools] == NAMES
    for tool in tools:
        assert tool.parameters["required"] == list(tool.parameters["properties"]) == list(TURN)
        assert tool.parameters["additionalProperties"] is False


def test_each_tool_accepts_its_own_example_and_no_other():
    height = Parameter(name="height", min=0.5, max=0.85, default=0.7)
    declared = declared_actions({"crouch": Declaration("mlp", (height,), "Lower the body.")})
    examples = {tool.name: tool.description.rpartition("Example: ")[2] for tool in ToolSession(declared).tools()}
    assert list(examples) == [*NAMES, "crouch"]
    for name in examples:
        for owner, example in examples.items():
            checked = ToolSession(declared).call(call(name, action_name=example))
            assert isinstance(checked, AcceptedCall) == (name == owner)


def test_an_accepted_call_gives_its_action_and_the_next_observation_id():
    accepted = ToolSession().call(call())
    assert (accepted.action.cond, accepted.visible_state) == (-120, "A wall.")
    assert json.loads(accepted.result) == {
        "request_id": "a",
        "observation_id": 1,
        "action": {
            "action_id": None,
            "action_name": "Turn<right><120>",
            "skill": "turn",
            "cond": -120,
            "source_index": 0,
        },
        "done": False,
        "termination_reason": None,
    }


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (call("jump", observation_id=5), "no such tool"),
        (call() | {"arguments": '{"request_id": '}, "exactly these keys"),
        (call() | {"arguments": "[]"}, "exactly these keys"),
        (call(speed=1, observation_id=5), "exactly these keys"),
        (call(visible_state=" \n", observation_id=5), "visible_state must be a string"),
        (call(request_id=7), "request_id must be a string"),
        (call(observation_id=1, action_name="Jump"), "which is 0"),
        (call(observation_id=0.0), "which is 0"),
        (call(observation_id=False), "which is 0"),
        (call(observation_id="0"), "which is 0"),
        (call(action_name="Turn 90"), "action_name is Turn<SIDE><DEGREES>"),
        (call("sit"), "action_name is Sit down<HEIGHT>"),
    ],
)
def test_the_first_failed_check_gives_the_error_and_uses_up_nothing(bad, error):
    session = ToolSession()
    rejected = session.call(bad)
    assert rejected.is_error and error in rejected.result
    assert isinstance(session.call(call()), AcceptedCall)


def test_a_repeated_call_gets_its_stored_result_and_another_call_cannot_take_its_id():
    session = ToolSession()
    first = session.call(call())
    assert session.call(call()) == RejectedCall(first.result, is_error=False)
    assert "belongs to another call" in session.call(call(observation_id=1)).result
    assert isinstance(session.call(call(request_id="b", observation_id=1)), AcceptedCall)


VALUES = st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.text(max_size=3) | st.lists(st.none())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.dictionaries(st.sampled_from([*TURN, "other"]), VALUES, max_size=2), max_size=8))
def test_accepted_calls_always_name_the_latest_observation_and_a_new_id(changes):
    session, accepted = ToolSession(), []
    for number, change in enumerate(changes):
        fields = {"request_id": str(number), "observation_id": len(accepted)} | change
        if isinstance(checked := session.call(call(**fields)), AcceptedCall):
            assert type(fields["observation_id"]) is int and fields["observation_id"] == len(accepted)
            assert fields["request_id"] not in accepted and "other" not in change
            accepted.append(fields["request_id"])
        else:
            assert change and checked.result
