"""The recorded cases, their room as a Scene, and the release's body welded for pybullet."""

import json
from dataclasses import dataclass, replace
from functools import cache
from xml.etree import ElementTree

import numpy as np
import pytest

from clawfleet.engine.skeleton import JOINTS
from clawfleet.engine.world.body import BodyModel
from clawfleet.engine.world.embedded import EmbeddedWorld
from clawfleet.engine.world.scene import Part, Scene, SceneObject
from tests.data import GOLDEN, RELEASE

FOLDER = GOLDEN / "world"
CASES = json.loads((FOLDER / "cases.json").read_bytes())
every_case = pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.golden) for name in CASES])

GROUPS = {
    "head": ("head", "jaw", "eye"),
    "hand_arm": ("collar", "shoulder", "elbow", "wrist"),
    "leg": ("hip", "knee", "ankle", "foot"),
    "torso": ("pelvis", "spine", "neck"),
}


@cache
def arrays(name):
    with np.load(FOLDER / "cases" / f"{name}.npz") as file:
        return dict(file)


@cache
def room():
    """Habitat's stage has a skin, which collides but is not drawn."""
    data = json.loads((FOLDER / "boxes.json").read_bytes())

    def part(box, origin=(0, 0, 0)):
        return Part("box", tuple(np.subtract(box["center"], origin)), tuple(box["size"]), tuple(box["color"]))

    drawn = [replace(part(box), solid=False) for box in data["stage"]["boxes"]]
    skin = [
        replace(p, size=tuple(np.add(p.size, 2 * data["stage"]["margin"])), solid=True, visible=False) for p in drawn
    ]
    objects = tuple(
        SceneObject(
            name=thing["handle"],
            category=thing["category"],
            parts=tuple(part(box, thing["position"]) for box in thing["boxes"]),
            position=tuple(thing["position"]),
            mass=thing["mass"] if thing["motion_type"] == "DYNAMIC" else None,
        )
        for thing in data["objects"]
    )
    return Scene(scene_id=data["scene_id"], stage=(*drawn, *skin), objects=objects)


@cache
def release_body():
    """pybullet cannot hold 54 spherical joints, so those that no motion turns are welded. The meshes are not drawn."""
    folder = RELEASE / "resources" / "agent" / "neutral_beta0_handmerged"
    robot = ElementTree.parse(folder / "neutral_beta0_handmerged.urdf").getroot()
    for joint in robot.findall("joint"):
        ElementTree.SubElement(joint, "axis", xyz="1 0 0")
        if joint.get("name") not in JOINTS:
            joint.set("type", "fixed")
    for link in robot.findall("link"):
        mesh, size = link.find("collision/geometry/mesh"), np.zeros(3)
        if mesh is not None:
            path = folder / mesh.get("filename")
            mesh.set("filename", str(path))
            triangles = np.fromfile(path, [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("_", "<u2")], offset=84)
            size = np.ptp(triangles["corners"].reshape(-1, 3), axis=0)
        squares = (size + 0.04) ** 2  # Habitat ignores the file's inertia, and uses the bounding box grown by 2 cm
        inertia = float(link.find("inertial/mass").get("value")) / 12 * (squares.sum() - squares)
        link.find("inertial/inertia").attrib.update(zip(("ixx", "iyy", "izz"), map(str, inertia), strict=True))
        for visual in link.findall("visual"):
            link.remove(visual)
    return BodyModel(
        urdf=ElementTree.tostring(robot, "unicode"), shift=np.load(folder / "shift.npy")[0].astype(float), parts={}
    )


@dataclass
class Replay:
    spawn: object
    steps: list
    camera: np.ndarray  # at the spawn

    @property
    def rows(self):
        """(frame, part, other, height), with frames counted from the start."""
        return [
            (15 * step + row.frame, row.part, row.other, row.height)
            for step, result in enumerate(self.steps)
            for row in result.contacts
        ]


def replay(name, body, offset=(0, 0, 0)):
    """Simulates a case's motion, moved by `offset` in the motion's frame."""
    data, moved = arrays(name), np.pad(np.float32(offset), (0, 72))
    world = EmbeddedWorld(room(), CASES[name]["object_category"], body=body)
    result = Replay(world.reset(data["initial_xb_world_75"] + moved), [], world.camera().matrix)
    for chunk in data["xb_world_75"]:
        result.steps.append(world.step(chunk + moved, render=False))
    world.close()
    return result


def recorded_rows(name):
    columns = (arrays(name)[f"contact_{key}"].tolist() for key in ("frame", "part", "other", "height"))
    return list(zip(*columns, strict=True))


def outcome(name, rows):
    """Which steps and body groups collide, what is touched, and whether the pelvis ends on a target."""
    loose = {thing.name for thing in room().objects if thing.mass}
    floor, last = CASES[name]["body_scene"]["episode_floor_y"], 15 * len(CASES[name]["skills"]) - 1
    collisions = [
        (frame, part) for frame, part, other, height in rows if other not in loose and height - floor > 0.0205
    ]
    return {
        "steps": {frame // 15 for frame, _ in collisions},
        "groups": {group for group, words in GROUPS.items() for _, part in collisions if any(w in part for w in words)},
        "touched": {other for _, _, other, _ in rows},
        "seated": any(row[:2] == (last, "pelvis") and row[2] in CASES[name]["targets"] for row in rows),
    }
