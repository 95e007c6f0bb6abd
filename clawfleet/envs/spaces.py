"""An environment's actions and observations as numbers and arrays. Only their Gymnasium spaces need Gymnasium."""

import operator
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
from isal import isal_zlib

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.interface import parse_choice
from clawfleet.engine.tasks.episode import CATEGORIES, Episode
from clawfleet.engine.world.camera import MAX_DEPTH_M
from clawfleet.engine.world.interface import View
from clawfleet.envs.task import EnvTask
from clawfleet.errors import InputError

Arrays = dict[str, Any]

LIMBS = ("head", "torso", "left arm", "right arm", "left leg", "right leg")  # the order of "collisions"
_JOINTS = 54
_PNG_DATA = slice(41, -16)  # after the signature, IHDR and IDAT's header; before IDAT's checksum and IEND
_MAX_METRES = 100.0  # only a body that falls out of the world moves so far in a step
# A trained policy depends on this order, so a change needs a new version of the environment's id.
_DEFAULT_ACTIONS = (
    actions.stop(),
    *map(actions.walk, ("slow", "normal", "fast")),
    *map(actions.turn, (15, -15, 45, -45, 90, -90)),
    *map(actions.side_step, (0.25, -0.25)),
    actions.step_back(0.25),
    actions.sit(0.45),
    actions.climb_up(),
    actions.climb_down(),
)


class EnvSpaces:
    """Numbers the actions, and turns views into arrays."""

    def __init__(self, task: EnvTask, names: Sequence[str] | None = None) -> None:
        """By default the actions are a fixed set of the paper's, and each declared skill with its default values."""
        self._task = task
        if names is None:
            declared = (each.action([p.default for p in each.declaration.parameters]) for each in task.declared)
            self._actions = (*_DEFAULT_ACTIONS, *declared)
        elif isinstance(names, str) or not isinstance(names, Sequence) or not names:
            raise InputError(f"actions: expected a list of at least one action's name, found {names!r:.80}")
        else:
            try:
                self._actions = tuple(parse_choice(name, task.declared) for name in names)
            except ValueError as error:
                raise InputError(f"actions: {error}") from None
        self.action_names = tuple(action.action_name for action in self._actions)

    def action(self, index: Any) -> Action:
        """`index` is a whole number of any type, such as NumPy's."""
        try:
            if (number := operator.index(index)) >= 0:
                return self._actions[number]
        except (TypeError, IndexError):
            pass
        expected = f"a number from 0 to {len(self._actions) - 1}, an action's name or a clawfleet.Choice"
        raise InputError(f"action: expected {expected}, found {index!r:.80}")

    def observation(self, episode: Episode, view: View) -> Arrays:
        """Every array is new, so the caller may keep or change it."""
        assert view.png and view.senses
        arrays: Arrays = {"image": decode_ego_png(view.png, self._task.image_size)}
        arrays["target"] = np.int64(CATEGORIES.index(episode.object_category))
        if view.depth is not None:
            arrays["depth"] = view.depth.astype(np.float32)
        if body := view.senses.proprioception:
            metres = np.clip([body.pelvis_height_m, body.forward_m, body.left_m, body.up_m], -_MAX_METRES, _MAX_METRES)
            radians = [np.radians(body.turned_left_deg), *body.joint_rotations.ravel()]
            arrays["proprioception"] = np.array([*metres, *radians], np.float32)
        if (touching := view.senses.collisions) is not None:
            arrays["collisions"] = np.array([limb in touching for limb in LIMBS], np.int8)
        return arrays

    def action_space(self) -> Any:
        return _gymnasium_spaces().Discrete(len(self._actions))

    def observation_space(self) -> Any:
        spaces, size = _gymnasium_spaces(), self._task.image_size
        limits = np.array([_MAX_METRES] * 4 + [2 * np.pi] * (1 + 3 * _JOINTS), np.float32)
        parts = {
            "image": spaces.Box(0, 255, (*size, 3), np.uint8),
            "target": spaces.Discrete(len(CATEGORIES)),
            "depth": spaces.Box(0, MAX_DEPTH_M, size, np.float32),
            "proprioception": spaces.Box(-limits, limits),
            "collisions": spaces.MultiBinary(len(LIMBS)),
        }
        return spaces.Dict({name: parts[name] for name in ("image", "target", *self._task.observe)})


def decode_ego_png(png: bytes, size: tuple[int, int]) -> np.ndarray:
    """Undoes `encode_png`, which stores each row's difference from the one above. Pillow takes twice as long."""
    rows = np.frombuffer(isal_zlib.decompress(png[_PNG_DATA]), np.uint8).reshape(size[0], -1)[:, 1:].copy()
    for above, row in pairwise(rows):  # quicker than cumsum, which goes down one column at a time
        row += above
    return rows.reshape(*size, 3)


def _gymnasium_spaces() -> ModuleType:
    try:
        return import_module("gymnasium.spaces")
    except ModuleNotFoundError:
        raise InputError("spaces need Gymnasium; install it with: pip install 'gymnasium>=1.1'") from None
