from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from clawfleet.engine.motion import frames
from clawfleet.engine.motion.solver import BatchedSolver, PlainSolver
from tests.engine.motion.cases import advance, assert_same_frames, each_chain, recorded, with_skills

pytestmark = pytest.mark.golden


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@each_chain
def test_the_plain_solver_gives_the_recorded_velocities_and_futures(folder):
    chain = recorded(folder)
    solver = PlainSolver(chain.weights)
    assert_close([solver.velocity(call, chain.velocity_tau) for call in chain.calls], chain.velocity)
    assert_close([solver.solve(call) for call in chain.calls], chain.future)


@each_chain
@pytest.mark.parametrize("batched", [False, True], ids=["plain", "batched"])
def test_a_whole_chain_follows_the_recorded_one(folder, batched):
    chain = recorded(folder)
    solver = BatchedSolver(chain.weights) if batched else PlainSolver(chain.weights)
    state, pose = frames.initial_state(chain.weights.seed, chain.init_offset, chain.init_yaw)
    assert_same_frames(pose, chain.initial_xb_world_75)
    for call, expected in zip(chain.calls, chain.xb_world_75, strict=True):
        assert_same_frames(state.history, call.history)
        own = replace(call, history=state.history)
        state, chunk = advance(state, solver.solve([own])[0] if batched else solver.solve(own))
        assert_same_frames(chunk, expected)


@each_chain
def test_one_mixed_batch_gives_the_recorded_futures(folder):
    chain = recorded(folder)
    assert_close(BatchedSolver(chain.weights).solve(chain.calls), chain.future)


@each_chain
def test_one_mixed_batch_gives_the_recorded_velocities(folder):
    chain = recorded(folder)
    steps = Fraction(str(chain.velocity_tau)).denominator  # puts that time in the tables
    solver = BatchedSolver(with_skills(chain.weights, lambda name: {"nfe_steps": steps}))
    assert_close(solver.velocity(chain.calls, chain.velocity_tau), chain.velocity)


@each_chain
def test_the_tolerance_tells_the_base_variants_apart(folder):
    chain = recorded(folder)
    skills = chain.weights.manifest.skills
    solver = PlainSolver(with_skills(chain.weights, lambda name: {"rounded_base": not skills[name].rounded_base}))
    for call, expected in zip(chain.calls, chain.velocity, strict=True):
        assert np.abs(solver.velocity(call, chain.velocity_tau) - expected).max() > 1e-4
