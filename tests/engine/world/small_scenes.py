"""Small scenes and scripted motions. The body starts at the origin and faces the world's -z."""

import numpy as np

from clawfleet.engine.skeleton import JOINTS, PELVIS_OFFSET, REST_JOINTS, SOLE_DEPTH
from clawfleet.engine.world.scene import Part, Scene, SceneObject

GREY = (150, 150, 150)
STANDING = SOLE_DEPTH - REST_JOINTS[JOINTS.index("left_foot"), 1]  # the pelvis's height
FLOOR = Part("box", (0, -0.1, 0), (12, 0.2, 12), GREY)


def block(name, position, size, *, category=None, mass=None, yaw=0.0, shape="box"):
    """An object of one part, standing on `position`."""
    parts = (Part(shape, (0, size[1] / 2, 0), size, (200, 40, 40)),)
    return SceneObject(name=name, category=category, parts=parts, position=position, mass=mass, yaw=yaw)


def scene(*objects, stage=(FLOOR,)):
    """With a bed far off to one side, since a world needs a target."""
    bed = block("bed", (5, 0, 5), (1, 0.5, 1), category="bed")
    return Scene(scene_id="test", stage=tuple(stage), objects=(bed, *objects))


def pose(forward=0.0, height=STANDING, **joints):
    """A row with the arms down, the pelvis at `height`, and the named joints turned by rotation vectors."""
    row = np.zeros(75, np.float32)
    row[:3] = np.array([0, height, forward]) - PELVIS_OFFSET
    for name, turn in {"left_shoulder": (0, 0, -1.4), "right_shoulder": (0, 0, 1.4), **joints}.items():
        row[3 + 3 * JOINTS.index(name) :][:3] = turn
    return row


def glide(start, end):
    """One chunk from one row to another."""
    return np.linspace(start, end, 15, dtype=np.float32)


STILL = glide(pose(), pose())
FORWARD = glide(pose(), pose(0.5))  # translation is relative, so this can be simulated again and again


def simulate(world, chunks):
    return [world.step(chunk, render=False) for chunk in chunks]


def touched(steps):
    return {contact.other for result in steps for contact in result.contacts}
