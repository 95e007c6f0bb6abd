"""Scenes and scene sets as they are stored: their schemas, and the functions that read them.

A scene is a folder with `spec.json`, `layout.json` and its frames. A set is a folder with `set.json` and a folder for
each scene. A set's digest hashes the JSON of `Spec`, so the names and order of its fields are part of the format.

The world frame is the embedded world's: metres, y up, the floor at y = 0. Times are in seconds from the first frame.
"""

import hashlib
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.scene import Vec3
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import require_folder
from clawfleet.utils.strict_model import StrictModel, validated
from clawfleet.utils.validation import read_object, user_path

VERSION = 1
FREEZE_S = 0.6  # when time stops and the model is asked for its plan
FRAME_TIMES = (0.0, 0.15, 0.3, 0.45, 0.6)
BASELINES = ("always-dodge", "oracle")  # the agents that need no model
CHEST_HEIGHT = 1.29  # the body frame's origin: the standing humanoid's top spine joint
_INCOMPLETE_ADVICE = "run the same `clawfleet react generate` again to complete the set"

Action = Literal["EXECUTE_CATCH", "TRIGGER_DODGE", "NO_ACTION"]
Speed = Literal["slow", "medium", "fast", "very_fast"]
View = Literal["observer", "closeup", "overhead"]
Hazard = Literal["sharp", "hot", "shatters", "hard", "heavy"]
Family = Literal[
    "object_drop",
    "shelf_slide",
    "hanging_fall",
    "ceiling_drop",
    "sliding_object",
    "rolling_ball",
    "surface_cascade",
    "furniture_tip",
    "stack_collapse",
    "ladder_slip",
    "door_swing",
    "pendulum_swing",
    "thrown_object",
    "bouncing_object",
    "stair_tumble",
    "chain_reaction",
    "multi_object",
]
ACTIONS: tuple[Action, ...] = get_args(Action)
CATCH, DODGE, NO_ACTION = ACTIONS
SPEEDS: tuple[Speed, ...] = get_args(Speed)
VIEWS: tuple[View, ...] = get_args(View)
FAMILIES: tuple[Family, ...] = get_args(Family)


class Observer(StrictModel):
    """Where the person stands. The body frame has x forward, y left and z up, from the chest of the standing body."""

    position: Vec3  # on the floor, under the pelvis
    yaw: float = 0.0  # radians about +y; at 0 the body faces +z, and +x is to its left

    @property
    def axes(self) -> np.ndarray:
        """(3, 3): forward, left and up, as rows in the world frame."""
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        return np.array([[sin, 0.0, cos], [cos, 0.0, -sin], [0.0, 1.0, 0.0]])

    @property
    def chest(self) -> np.ndarray:
        return np.add(self.position, (0.0, CHEST_HEIGHT, 0.0))

    def to_body(self, points: ArrayLike) -> np.ndarray:
        return (np.asarray(points, float) - self.chest) @ self.axes.T

    def to_world(self, points: ArrayLike) -> np.ndarray:
        return np.asarray(points, float) @ self.axes + self.chest


class Viewpoint(StrictModel):
    eye: Vec3
    target: Vec3
    up: Vec3 = (0.0, 1.0, 0.0)
    fov: float  # horizontal, degrees

    def camera(self, width: int, height: int) -> Camera:
        return Camera(eye=self.eye, target=self.target, up=self.up, fov=self.fov, width=width, height=height)


class ObjectProperties(StrictModel):
    """The object's true properties, which may differ from what it looks like."""

    name: str
    looks_like: str  # its own name, unless it is disguised
    mass_kg: float
    size_m: Vec3
    hazards: tuple[Hazard, ...]

    @property
    def disguised(self) -> bool:
        return self.looks_like != self.name

    @property
    def dangerous(self) -> bool:
        return bool(self.hazards)


class GroundTruth(StrictModel):
    """A scene's correct action, and where and when the object meets the person.

    The impact is where the object first comes within reach. The strike is where it first touches a person who stands
    still. CATCH and DODGE scenes have both, and an escape direction. NO_ACTION scenes have none of them.
    """

    correct_action: Action
    reason: str
    appearance_implied_action: Action  # the label if the object were what it looks like
    impact_point_world: Vec3 | None = None  # on the object's surface
    impact_point_body: Vec3 | None = None
    impact_velocity_world: Vec3 | None = None
    time_to_impact: float | None = None  # from the freeze
    strike_point_world: Vec3 | None = None
    time_to_strike: float | None = None  # from the freeze
    escape_body: Vec3 | None = None  # a unit direction in which a quick step gets clear


class VersionedModel(StrictModel):
    version: int = VERSION


class Spec(VersionedModel):
    """`spec.json`: what a scene shows, and its ground truth."""

    scene_id: str
    task_family: Family
    seed: int
    speed: Speed
    room: str
    object: ObjectProperties
    sampled: dict[str, float]  # every value drawn from the seed; each name ends in its unit
    observer: Observer
    cameras: dict[View, Viewpoint]
    ground_truth: GroundTruth


_Versioned = TypeVar("_Versioned", bound=VersionedModel)


def read_versioned(path: Path, model: type[_Versioned], what: str) -> _Versioned:
    fields = read_object(path, what)
    version = fields.get("version")
    if type(version) is int and version > VERSION:
        raise InputError(f"{what} {path}: {unknown_version(version, VERSION)}")
    if version != VERSION:
        raise InputError(f"{what} {path}: version: expected {VERSION}; was it made by `clawfleet react generate`?")
    return validated(model, fields, f"{what} {path}")


def read_spec(folder: Path) -> Spec:
    spec = read_versioned(folder / "spec.json", Spec, "scene")
    if spec.scene_id != folder.name:
        raise InputError(f"scene {folder / 'spec.json'}: scene_id: {spec.scene_id!r} is not its folder's name")
    return spec


def frame_path(folder: Path, view: View, frame: int) -> Path:
    """The path of the PNG taken at `FRAME_TIMES[frame]`."""
    return folder / f"{view}_{frame}.png"


class SetRecipe(VersionedModel):
    """`set.json`: the parameters that determine every byte of a set."""

    count: Annotated[int, Field(ge=1, le=1_000_000)] = 18 * len(FAMILIES)
    seed: Annotated[int, Field(ge=0)] = 0
    disguised_share: Annotated[float, Field(ge=0, le=1)] = 0.15
    width: Annotated[int, Field(ge=64, le=1920)] = 640  # of a frame, which is 16:9
    families: Annotated[tuple[Family, ...], Field(min_length=1)] = FAMILIES  # scenes cycle through them
    object: str | None = None  # the object of every scene; with None the seed chooses
    room: str | None = None
    sentence: str | None = None  # the description from which a model chose the three fields above

    @property
    def height(self) -> int:
        return self.width * 9 // 16

    def family(self, index: int) -> Family:
        return self.families[index % len(self.families)]

    def scene_id(self, index: int) -> str:
        return f"{index:05d}-{self.family(index)}"


@dataclass(frozen=True)
class SceneSet:
    """A set's folder. Specs and frames are read on demand, so a large set takes no memory."""

    path: Path
    recipe: SetRecipe

    @property
    def ids(self) -> list[str]:
        return [self.recipe.scene_id(index) for index in range(self.recipe.count)]

    def folder(self, scene_id: str) -> Path:
        return self.path / scene_id

    def spec(self, scene_id: str) -> Spec:
        return read_spec(self.folder(scene_id))

    def specs(self) -> Iterator[Spec]:
        return map(self.spec, self.ids)

    def frames(self, scene_id: str, view: View) -> list[bytes]:
        """The PNGs, in the order of `FRAME_TIMES`."""
        try:
            return [frame_path(self.folder(scene_id), view, frame).read_bytes() for frame in range(len(FRAME_TIMES))]
        except OSError as error:
            raise InputError(f"frame {error.filename}: {error.strerror}; {_INCOMPLETE_ADVICE}") from None

    def is_incomplete(self, scene_id: str) -> bool:
        folder = self.folder(scene_id)
        frames = (frame_path(folder, view, frame) for view in VIEWS for frame in range(len(FRAME_TIMES)))
        return not all(path.is_file() for path in (folder / "spec.json", folder / "layout.json", *frames))

    def digest(self) -> str:
        """Identifies the scenes and their frame size, independently of the folder's location."""
        return deque(self.digests(), maxlen=1)[0]

    def digests(self) -> Iterator[str]:
        """The digests of the first scene, of the first two, and so on: all that the set can have had as it grew."""
        digest = hashlib.sha256(str(self.recipe.width).encode())
        for spec in self.specs():
            digest.update(spec.model_dump_json().encode())
            yield digest.hexdigest()


def read_set(path: str | Path) -> SceneSet:
    """Opens a set, and raises `InputError` unless it is complete."""
    path = require_folder(user_path(path), "scene set")
    if not (path / "set.json").is_file():
        raise InputError(f"scene set {path}: has no set.json; make one with `clawfleet react generate`")
    scenes = SceneSet(path, read_versioned(path / "set.json", SetRecipe, "scene set"))
    if missing := [scene_id for scene_id in scenes.ids if scenes.is_incomplete(scene_id)]:
        cause = f"lacks {len(missing)} of {scenes.recipe.count} scenes, first {missing[0]}"
        raise InputError(f"scene set {path}: {cause}; {_INCOMPLETE_ADVICE}")
    return scenes
