"""Small scenes and sets whose every value is known: balls thrown at the observer."""

import numpy as np

from clawfleet.engine.world.camera import encode_png
from clawfleet.engine.world.config import GRAVITY
from clawfleet.engine.world.scene import Part
from clawfleet.react.scenes.simulation import Fixture, MovingBody, SceneLayout
from clawfleet.react.spec import (
    CATCH,
    DODGE,
    FRAME_TIMES,
    FREEZE_S,
    NO_ACTION,
    SPEEDS,
    VIEWS,
    GroundTruth,
    ObjectProperties,
    Observer,
    SetRecipe,
    Spec,
    frame_path,
)
from tests import commands

OBSERVER = Observer(position=(1.0, 0.0, -2.0), yaw=0.7)
FLOOR = Fixture(name="floor", parts=(Part("box", (0, -0.1, 0), (40, 0.2, 40), (200, 190, 170)),))


def ball(through, *, velocity=(-3.0, 0.0, -1.0), after=0.45, mass=0.15, name="ball"):
    """It flies through a point of the body frame, with that velocity, `after` seconds past the freeze."""
    flight, arriving, fall = 0.5, np.array(velocity) @ OBSERVER.axes, np.array([0, -GRAVITY, 0])
    return MovingBody(
        name=name,
        parts=(Part("ellipsoid", (0, 0, 0), (0.1, 0.1, 0.1), (220, 30, 30)),),
        hull="sphere",
        size=(0.1, 0.1, 0.1),
        mass=mass,
        friction=0.5,
        restitution=0.3,
        position=tuple(OBSERVER.to_world(through) - arriving * flight + fall * flight**2 / 2),
        velocity=tuple(arriving - fall * flight),
        start_s=FREEZE_S + after - flight,
    )


def scene(*bodies, label=CATCH, fixtures=()):
    truth = GroundTruth(
        correct_action=label,
        reason="",
        appearance_implied_action=label,
        impact_point_body=(0.45, 0.0, -0.1),
        time_to_strike=0.1,  # keeps it short
        escape_body=(0.0, 1.0, 0.0),
    )
    spec = Spec(
        scene_id="00000-thrown_object",
        task_family="thrown_object",
        seed=0,
        speed="slow",
        room="yard",
        object=ObjectProperties(
            name="ball", looks_like="ball", mass_kg=bodies[0].mass, size_m=bodies[0].size, hazards=()
        ),
        sampled={},
        observer=OBSERVER,
        cameras={},
        ground_truth=truth,
    )
    return spec, SceneLayout(fixtures=(FLOOR, *fixtures), bodies=bodies)


POINT = (0.45, 0.0, -0.1)
# label, hazards, what it looks like
KINDS = [(CATCH, (), "ball"), (DODGE, ("sharp",), "ball"), (DODGE, (), "apple"), (NO_ACTION, ("hot",), "ball")]


def spec_and_layout(index, scene_id="x", family="thrown_object"):
    label, hazards, looks_like = KINDS[index % len(KINDS)]
    spec, layout = scene(ball(POINT if label != NO_ACTION else (0.45, 2.0, -0.1)), label=label)
    truth = {"impact_point_body": None} if label == NO_ACTION else {"time_to_strike": 0.55}
    changes = {
        "scene_id": scene_id,
        "task_family": family,
        "speed": SPEEDS[index // 2 % 4],
        "object": spec.object.model_copy(update={"hazards": hazards, "looks_like": looks_like}),
        "ground_truth": spec.ground_truth.model_copy(update=truth),
    }
    return spec.model_copy(update=changes), layout


def write_set(path, count=8):
    recipe = SetRecipe(count=count, width=64, families=("thrown_object", "bouncing_object"))
    path.mkdir()
    (path / "set.json").write_text(recipe.model_dump_json())
    for index in range(count):
        folder = path / recipe.scene_id(index)
        folder.mkdir()
        spec, layout = spec_and_layout(index, folder.name, recipe.family(index))
        (folder / "spec.json").write_text(spec.model_dump_json())
        (folder / "layout.json").write_text(layout.model_dump_json())
        for place, view in enumerate(VIEWS):
            for frame in range(len(FRAME_TIMES)):
                pixels = np.full((recipe.height, recipe.width, 3), (index % 256, 80 * place, 50 * frame), np.uint8)
                frame_path(folder, view, frame).write_bytes(encode_png(pixels))
    return path


def invoke(*args, status=0):
    result = commands.invoke(*args)
    assert result.exit_code == status, result.output
    return result.stdout
