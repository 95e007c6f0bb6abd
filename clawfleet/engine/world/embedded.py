"""The embedded world: one episode's body and scene, on pybullet."""

import numpy as np

from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import HUMANOID, BodyModel
from clawfleet.engine.world.bullet.physics import BulletPhysics, center_of_mass
from clawfleet.engine.world.camera import Camera, ego_camera, encode_png, encode_thumbnail
from clawfleet.engine.world.controller import Controller
from clawfleet.engine.world.frames import TargetMotion, swap_frame
from clawfleet.engine.world.observations import Spawn, StepResult, View
from clawfleet.engine.world.render.draw import draw
from clawfleet.engine.world.scene import Scene, Shapes


class EmbeddedWorld:
    """Reset it once, play chunks, and close it. Its readings depend on its inputs alone.

    With `contacts` off it lists none. Looking for them can move a trajectory by millimetres; rendering cannot.
    """

    def __init__(self, scene: Scene, category: str, *, contacts: bool = True, body: BodyModel = HUMANOID) -> None:
        things = scene.objects
        # Groups of parts: the stage, then the objects, then the body's links.
        self._targets = {thing.name: group for group, thing in enumerate(things, 1) if thing.category == category}
        if not self._targets:
            raise ValueError(f"scene {scene.scene_id} has no {category}")
        self._contacts = contacts
        self._shift = swap_frame(body.shift)
        self._physics = BulletPhysics(scene, body.urdf)
        self._controller = Controller(self._physics, body.shift)
        self.watch = self._controller.watch  # the stages of the last chunk
        self._placed = False

        links = self._physics.links
        self._point_names = (*links, *body.markers)
        self._carriers = [links.index(link) for link, _ in body.markers.values()]
        self._offsets = np.reshape([offset for _, offset in body.markers.values()], (-1, 3))
        groups = [scene.stage, *(thing.parts for thing in things), *(body.parts.get(link, ()) for link in links)]
        self._shapes = Shapes.of([[part for part in group if part.visible] for group in groups])
        self._target_shapes = Shapes.of([groups[group] for group in self._targets.values()])
        self._positions = np.array([np.zeros(3), *(thing.position for thing in things), *np.zeros((len(links), 3))])
        self._rotations = np.array([np.eye(3), *(thing.rotation for thing in things), *[np.eye(3)] * len(links)])
        group_of = {thing.name: group for group, thing in enumerate(things, 1)}
        self._loose = [group_of[name] for name in self._physics.loose]
        self._centers = np.reshape([center_of_mass(things[group - 1]) for group in self._loose], (-1, 3))

    def reset(self, initial_xb_world_75: np.ndarray) -> Spawn:
        if self._placed:
            raise RuntimeError("a world is reset once; make a new one for each episode")
        physics = self._physics
        poses = self._controller.reset(TargetMotion.of(np.asarray(initial_xb_world_75)[None]))
        self._placed = True
        return Spawn(
            poses=poses,
            object_names=physics.loose,
            object_ids=physics.loose_ids,
            targets=tuple(self._targets),
            joint_count=len(physics.joints),
            body_min_y=physics.lowest_point(),
            floor_hits=physics.floor_hits(),
            contacts=physics.contacts(0)[0] if self._contacts else [],
            view=self._view(render=True),
        )

    def play(self, chunk: np.ndarray, *, render: bool = True) -> StepResult:
        """Follow (15, 75) generated frames. A chunk that is not finite raises ValueError and changes nothing."""
        if not self._placed:
            raise RuntimeError("the world has not been reset")
        poses, contacts, pairs = self._controller.play(TargetMotion.of(chunk), contacts=self._contacts)
        return StepResult(poses=poses, contacts=contacts, pairs=pairs, view=self._view(render=render))

    def camera(self) -> Camera:
        """The ego camera as it is now."""
        return self._camera(*self._body_points())

    def close(self) -> None:
        self._physics.close()

    def _body_points(self) -> tuple[np.ndarray, np.ndarray]:
        """The links' origins followed by the markers, and the links' rotations."""
        origins, turns = self._physics.link_poses()
        return np.vstack([origins, origins[self._carriers] + quat.rotate(turns[self._carriers], self._offsets)]), turns

    def _camera(self, points: np.ndarray, turns: np.ndarray) -> Camera:
        left, right, head = map(self._point_names.index, ("left_eye_smplhf", "right_eye_smplhf", "head"))
        return ego_camera(points[left], points[right], quat.to_matrix(turns[head]))

    def _view(self, *, render: bool) -> View:
        points, turns = self._body_points()
        origins = points[: len(turns)]
        centers, spins = self._physics.object_poses()
        moving = [*self._loose, *range(-len(origins), 0)]
        self._rotations[moving] = quat.to_matrix(np.vstack([spins, turns]))
        placements = centers - np.einsum("kij,kj->ki", self._rotations[self._loose], self._centers)
        self._positions[moving] = np.vstack([placements, origins])

        png, thumbnail, pixels, targets = None, None, 0, list(self._targets.values())
        target_boxes = self._target_shapes.placed(self._positions[targets], self._rotations[targets]).boxes()
        self.watch.lap("physics")
        if render:
            image, groups = draw(self._shapes.placed(self._positions, self._rotations), self._camera(points, turns))
            pixels = sum(int(np.count_nonzero(groups == target)) for target in targets)
            self.watch.lap("render")
            png, thumbnail = encode_png(image), encode_thumbnail(image)
            self.watch.lap("png")
        forward = self._rotations[-len(origins)][:, 2]
        return View(
            png=png,
            thumbnail=thumbnail,
            target_pixels=pixels,
            root=tuple(origins[0].tolist()),
            heading=float(np.arctan2(forward[0], forward[2])),
            body_points=np.vstack([origins[0] - self._shift, points]),
            target_boxes=target_boxes,
        )
