"""Drawing stored poses, with no physics."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import HUMANOID, LINK_PARTS, link_frames
from clawfleet.engine.world.bullet.physics import center_of_mass
from clawfleet.engine.world.camera import Camera, ego_camera
from clawfleet.engine.world.frames import FRAME_SWAP, swap_frame
from clawfleet.engine.world.observations import Poses
from clawfleet.engine.world.render.draw import draw
from clawfleet.engine.world.scene import Scene, Shapes

OUTSIDE_SIZE = 512


class Playback(Protocol):
    roots: np.ndarray  # (T, 3): the pelvis in each frame

    def views(self, frame: int, eye: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ego image, and the image from an upright camera at `eye`."""

    def clearance(self, origin: np.ndarray, directions: np.ndarray, most: float) -> np.ndarray:
        """How far each of (N, 3) unit rays goes before it meets the building or a fixed object, up to `most`."""


def fill_missing_poses(poses: Poses) -> Poses:
    """An object stays where it was last known to be."""
    known = ~(np.isnan(poses.object_position).any(axis=-1) | np.isnan(poses.object_rotation).any(axis=-1))
    last = np.maximum.accumulate(known * np.arange(len(known))[:, None]), np.arange(known.shape[1])
    return replace(poses, object_position=poses.object_position[last], object_rotation=poses.object_rotation[last])


def object_world_poses(poses: Poses) -> tuple[np.ndarray, np.ndarray]:
    """The loose objects' centres and quaternions in the world."""
    return swap_frame(poses.object_position), quat.multiply(
        FRAME_SWAP.as_quat(), quat.unit(poses.object_rotation.astype(float))
    )


class EmbeddedPlayback:
    def __init__(self, scene: Scene, poses: Poses) -> None:
        fixed = [thing for thing in scene.objects if thing.mass is None]
        loose = sorted((thing for thing in scene.objects if thing.mass is not None), key=lambda thing: thing.name)
        links = link_frames(poses, slice(None))
        self.roots = links["pelvis"][0]
        self._head = links["head"][0], links["head"][1].as_matrix()

        groups = [scene.stage, *(thing.parts for thing in fixed)]
        self._fixed = Shapes.of([[part for part in group if part.visible] for group in groups]).placed(
            np.array([np.zeros(3), *(thing.position for thing in fixed)]),
            np.array([np.eye(3), *(thing.rotation for thing in fixed)]),
        )
        groups = [*(thing.parts for thing in loose), *(LINK_PARTS[name] for name in links)]
        self._moving = Shapes.of([[part for part in group if part.visible] for group in groups])
        unseen = [group for group, name in enumerate(links, len(loose)) if name not in HUMANOID.parts]
        self._seen_by_ego = ~np.isin(self._moving.group, unseen)
        centers, spins = object_world_poses(poses)
        origins = centers - quat.rotate(spins, np.reshape([center_of_mass(thing) for thing in loose], (-1, 3)))
        self._positions = np.hstack([origins, np.stack([origin for origin, _ in links.values()], axis=1)])
        self._spins = np.hstack([spins, np.stack([turn.as_quat() for _, turn in links.values()], axis=1)])

    def views(self, frame: int, eye: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moving = self._moving.placed(self._positions[frame], quat.to_matrix(self._spins[frame]))
        origin, turn = (column[frame] for column in self._head)
        left, right = (origin + turn @ HUMANOID.markers[f"{side}_eye_smplhf"][1] for side in ("left", "right"))
        ego, _ = draw(self._fixed.joined(moving.only(self._seen_by_ego)), ego_camera(left, right, turn))
        camera = Camera(eye=eye, target=target, width=OUTSIDE_SIZE, height=OUTSIDE_SIZE)
        return ego, draw(self._fixed.joined(moving), camera)[0]

    def clearance(self, origin: np.ndarray, directions: np.ndarray, most: float) -> np.ndarray:
        """Each part counts as its box. One that holds the origin is passed through, as it is by the renderer."""
        fixed = self._fixed
        starts = np.einsum("nij,ni->nj", fixed.axes, origin - fixed.center)
        gaps = np.linalg.norm(np.maximum(np.abs(starts) - fixed.half, 0), axis=1)
        near = (gaps > 0) & (gaps < most)
        starts, half, along = starts[near, None], fixed.half[near, None], directions @ fixed.axes[near]
        along = np.copysign(np.maximum(np.abs(along), 1e-12), along)
        middle, reach = -starts / along, half / np.abs(along)
        enter, leave = (middle - reach).max(axis=-1), (middle + reach).min(axis=-1)
        return np.where((enter <= leave) & (enter > 0), enter, most).min(axis=0, initial=most)
