"""Putting a scene and a body into a simulation."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.bullet.client import Client, pybullet
from clawfleet.engine.world.render.shapes import Shapes
from clawfleet.engine.world.scene import Scene, SceneObject
from clawfleet.engine.world.urdf import Link, to_urdf, unit_meshes

# The paper's values. The friction of a contact is the product of its two sides'.
STAGE_FRICTION, OBJECT_FRICTION, PELVIS_FRICTION, LINK_FRICTION = 0.8, 1.0, 0.5, 0.4
OBJECT_DAMPING = 0.2

_FLAGS = pybullet.URDF_USE_INERTIA_FROM_FILE | pybullet.URDF_USE_IMPLICIT_CYLINDER | pybullet.URDF_IGNORE_VISUAL_SHAPES
_KEPT_OBJECTS = 512  # those of several houses, since a simulator opens a house's episodes one after another
_BODY_GROUP = 1 << 6  # the first that Bullet leaves free


@dataclass(frozen=True)
class Loaded:
    body: int
    names: dict[int, str]  # of the stage and of every object that has a solid part
    loose: list[int]  # in the order of their names


@lru_cache(maxsize=_KEPT_OBJECTS)
def center_of(thing: SceneObject) -> np.ndarray:
    """The centre of the box around a loose object's solid parts, in the object's frame. Its mass is centred there."""
    solid = [part for part in thing.parts if part.solid]
    if not solid:
        raise ValueError(f"loose object {thing.name!r} has no solid part")
    return Shapes.of([solid]).bounds(0).mean(axis=0)


def load(client: Client, scene: Scene, body_urdf: str) -> Loaded:
    client.setPhysicsEngineParameter(enableFileCaching=0)  # the cache is shared by every simulation in the process
    stage = SceneObject(name="stage", category=None, parts=scene.stage, position=(0.0, 0.0, 0.0))
    names, loose = {}, []
    with TemporaryDirectory(prefix="clawfleet-") as temporary:
        folder = Path(temporary)
        for name, text in unit_meshes().items():
            (folder / name).write_text(text)
        for number, thing in enumerate([stage, *sorted(scene.objects, key=lambda thing: thing.name)]):
            if thing.mass is None and not any(part.solid for part in thing.parts):
                continue
            handle = _load_object(client, thing, folder / f"{number}.urdf")
            client.changeDynamics(handle, -1, lateralFriction=STAGE_FRICTION if thing is stage else OBJECT_FRICTION)
            names[handle] = thing.name
            if thing.mass is not None:
                client.changeDynamics(handle, -1, linearDamping=OBJECT_DAMPING, angularDamping=OBJECT_DAMPING)
                loose.append(handle)
        (folder / "body.urdf").write_text(body_urdf)
        body = client.loadURDF(str(folder / "body.urdf"), flags=_FLAGS)
    client.changeDynamics(body, -1, lateralFriction=PELVIS_FRICTION, linearDamping=0, angularDamping=0)
    for link in range(client.getNumJoints(body)):
        client.changeDynamics(body, link, lateralFriction=LINK_FRICTION)
    for link in range(-1, client.getNumJoints(body)):  # links never collide with each other, so need not be paired
        client.setCollisionFilterGroupMask(body, link, _BODY_GROUP, ~_BODY_GROUP)
    return Loaded(body, names, loose)


def _load_object(client: Client, thing: SceneObject, path: Path) -> int:
    urdf, position, rotation = _describe(thing)
    path.write_text(urdf)
    # Maximal coordinates make a plain rigid body, which is far cheaper than a multibody of one link.
    return client.loadURDF(str(path), position, rotation, useMaximalCoordinates=True, flags=_FLAGS)


@lru_cache(maxsize=_KEPT_OBJECTS)
def _describe(thing: SceneObject) -> tuple[str, list[float], list[float]]:
    """Its URDF, and where that is placed."""
    center = np.zeros(3) if thing.mass is None else center_of(thing)
    parts = [replace(part, center=tuple(part.center - center)) for part in thing.parts if part.solid]
    position, rotation = thing.position + thing.rotation @ center, quat.from_rotvec(np.array([0.0, thing.yaw, 0.0]))
    return to_urdf([Link("base", parts, thing.mass or 0.0)]), position.tolist(), rotation.tolist()
