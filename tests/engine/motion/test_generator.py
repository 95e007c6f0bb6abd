import pytest
import torch

from clawfleet.engine.agent.decision import Action
from clawfleet.engine.generator import MotionGenerator
from clawfleet.engine.motion import frames, inference
from clawfleet.engine.motion.solver import MotionCall, PlainSolver, draw_noise
from clawfleet.engine.ports import ChunkRequest, FleetError, MotionSetup
from tests.engine.motion.cases import advance, assert_same_frames, refusal, with_skills


def generator(weights, **options):
    threads = torch.get_num_threads()
    return MotionGenerator(
        MotionSetup(manifest=weights.manifest, precision="float32", device="cpu", threads=threads, **options)
    )


@pytest.mark.parametrize(("asked", "used"), [(None, 2), (1, 1), (5, 5)])
def test_solver_steps_replace_the_manifests(random_weights, asked, used):
    weights = random_weights("bundled")
    state, _ = frames.initial_state(weights.seed, (0, 0, 0), 0)
    action = Action(skill="turn", cond=30.0, action_name="turn")
    started = generator(weights, solver_steps=asked)
    assert (
        started.checks.results["matches_plain"]
        and started.checks.results["batch_invariant"]
        and started.checks.warnings == []
    )
    (chunk,) = started.generate([ChunkRequest(seed=0, episode_key="a", step=0, action=action, state=state)])
    call = MotionCall("turn", 30.0, state.history, draw_noise(0, "a", 0))
    plain = PlainSolver(with_skills(weights, lambda name: {"nfe_steps": used}))
    assert_same_frames(chunk.xb_world_75, advance(state, plain.solve(call))[1])


def test_a_solver_that_fails_its_check_ends_the_run(random_weights, monkeypatch):
    attend = inference.attend
    monkeypatch.setattr(inference, "attend", lambda *arguments: 2 * attend(*arguments))
    with pytest.raises(FleetError, match="fails its check"):
        generator(random_weights("golden"))


@pytest.mark.parametrize("steps", [0, -1, 1001])
def test_impossible_solver_steps_are_refused(random_weights, steps):
    line = refusal(lambda: generator(random_weights("golden"), solver_steps=steps))
    assert f"from 1 to 1000, found {steps}" in line
