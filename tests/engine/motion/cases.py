"""The recorded chains: every folder under the golden `motion/` that holds a chain.json."""

import json
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import advance_all
from clawfleet.engine.motion.manifest import load_manifest
from clawfleet.engine.motion.solver import MotionCall
from clawfleet.engine.motion.weights import load_weights
from clawfleet.errors import InputError
from tests.data import GOLDEN

FOLDERS = sorted(path.parent for path in (GOLDEN / "motion").rglob("chain.json"))
each_chain = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
_CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"))
each_device = pytest.mark.parametrize("device", ["cpu", _CUDA])


@cache
def recorded(folder):
    chain = SimpleNamespace(**json.loads((folder / "chain.json").read_bytes()), **np.load(folder / "chain.npz"))
    chain.calls = [
        MotionCall(call["skill"], call["condition"], history, noise)
        for call, history, noise in zip(chain.calls, chain.history, chain.noise, strict=True)
    ]
    chain.weights = load_weights(load_manifest(folder / "manifest.json"))
    return chain


def assert_same_frames(found, expected, tolerance=1e-4):
    """Compares the root's orientation as a rotation, and every other column as a number."""
    found, expected = np.atleast_2d(found), np.atleast_2d(expected)
    apart = Rotation.from_rotvec(found[:, 3:6]) * Rotation.from_rotvec(expected[:, 3:6]).inv()
    assert apart.magnitude().max() < tolerance
    found, expected = (np.delete(frames, [3, 4, 5], axis=1) for frames in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def with_skills(weights, changes):
    """The weights, with `changes(name)` applied to each skill's entry."""
    skills = {name: replace(skill, **changes(name)) for name, skill in weights.manifest.skills.items()}
    return replace(weights, manifest=replace(weights.manifest, skills=skills))


def refusal(action, *arguments):
    """The one line of the InputError that the action raises."""
    with pytest.raises(InputError) as caught:
        action(*arguments)
    (line,) = str(caught.value).splitlines()
    return line


def advance(state, future):
    return advance_all([state], future[None])[0]
