"""Small scenes for trying motion in half-physics. The body starts at the origin and faces -z."""

from contextlib import closing

import numpy as np

from clawfleet.engine.motion.manifest import FUTURE
from clawfleet.engine.tasks.floorplan import TREAD
from clawfleet.engine.world.embedded import EmbeddedWorld
from clawfleet.engine.world.readings import Played
from clawfleet.engine.world.scene import Part, Scene, SceneObject

_HEEL = 0.065  # behind a standing pelvis
_WOOD, _CLOTH = (196, 160, 116), (178, 84, 72)
_FLOOR = Part("box", (0, -0.5, 0), (20, 1, 20), _WOOD)
_FAR_SEAT = Part("box", (20, 0, 20), (1, 1, 1), _CLOTH)  # a world needs a target, even one out of sight


def flat() -> Scene:
    return _course(_FLOOR)


def seat_behind(gap: float, height: float) -> Scene:
    """`gap` is from the heels."""
    return _course(_FLOOR, seat=_block(-_HEEL - gap - 0.6, -_HEEL - gap, 0, height, _CLOTH))


def flight(distance: float, risers: int, rise: float) -> Scene:
    """Stairs that begin `distance` ahead of the pelvis and go up, or down, by `rise` each to a landing."""
    edges = [-10, *(distance + TREAD * i for i in range(risers)), 20]
    return _course(*(_block(edges[i], edges[i + 1], -4, i * rise, _WOOD) for i in range(risers + 1)))


def play(scene: Scene, rollout: np.ndarray) -> list[Played]:
    """The outcome of each chunk of one script's world frames."""
    poses = rollout[:, :75].astype(np.float32)
    with closing(EmbeddedWorld(scene, "couch")) as world:
        world.reset(poses[0])
        return [world.play(chunk, render=False) for chunk in poses[1:].reshape(-1, FUTURE, 75)]


def pelvis_path(played: list[Played]) -> np.ndarray:
    """Where each chunk left the pelvis, (chunks, 3): to the left of the start, above its floor, and ahead of it."""
    return np.array([chunk.view.root for chunk in played]) * [-1, 1, -1]


def is_seated(chunk: Played) -> bool:
    return any((c.frame, c.part, c.other) == (FUTURE - 1, "pelvis", "couch") for c in chunk.contacts)


def _course(*stage: Part, seat: Part = _FAR_SEAT) -> Scene:
    couch = SceneObject(name="couch", category="couch", parts=(seat,), position=(0, 0, 0))
    return Scene(scene_id="course", stage=stage, objects=(couch,))


def _block(near: float, far: float, bottom: float, top: float, color: tuple[int, int, int]) -> Part:
    return Part("box", (0, (top + bottom) / 2, -(near + far) / 2), (1, top - bottom, far - near), color)
